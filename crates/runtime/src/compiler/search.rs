//! Where NVRTC may be, and which one suits this machine.
//!
//! The paths differ between systems, but they are NVIDIA's and Python's conventions, and so are not in `dwell-sys`.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use dwell_sys::dirs::HOME;

use super::nvrtc::Nvrtc;
use crate::cuda::Driver;
use crate::{Error, Result};

const NAMES: [&str; 2] =
    if cfg!(windows) { ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"] } else { ["libnvrtc.so.13", "libnvrtc.so.12"] };
/// The folders of libraries in a CUDA toolkit.
const IN_TOOLKIT: [&str; 2] = if cfg!(windows) { ["bin/x64", "bin"] } else { ["lib64", "lib"] };
/// The same in a conda environment.
const IN_CONDA: &[&str] = if cfg!(windows) { &["Library/bin/x64", "Library/bin"] } else { &["lib"] };
/// The same among Python's packages, for NVRTC 13 and 12.
const IN_SITE: [&str; 2] = match cfg!(windows) {
    true => ["nvidia/cu13/bin/x86_64", "nvidia/cuda_nvrtc/bin"],
    false => ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"],
};

/// Where, under the home folder, the help message has pip put NVRTC. Debian, Ubuntu and others refuse a plain `pip install`
/// outside a virtual environment, but allow one with `--target`.
const PIP_TARGET: &str = ".local/share/dwell";

pub(super) fn find() -> Result<Nvrtc> {
    let variable = |name: &str| env::var_os(name).filter(|value| !value.is_empty());
    if let Some(chosen) = variable("DWELL_NVRTC").map(PathBuf::from) {
        let files = if chosen.is_dir() { libraries_in(&chosen) } else { vec![chosen.clone()] };
        return choose(&files).map_err(|error| match error {
            Error::CompilerMissing { reason, .. } => Error::CompilerMissing {
                reason: format!("DWELL_NVRTC is {}: {reason}", chosen.display()),
                help: format!("set DWELL_NVRTC to {} or its folder, or unset it to search", NAMES.join(" or ")),
            },
            other => other,
        });
    }
    let on_loader_path = NAMES.iter().map(PathBuf::from);
    // On Unix, uv and pipx put a link to the program on the path.
    let program = env::current_exe().and_then(|program| program.canonicalize()).ok();
    let installed = folders(variable, program.as_deref()).into_iter().flat_map(|folder| libraries_in(&folder));
    choose(&on_loader_path.chain(installed).collect::<Vec<_>>())
}

/// The first library that the driver accepts and that knows every GPU, or else the first that the driver accepts.
fn choose(files: &[PathBuf]) -> Result<Nvrtc> {
    let driver = Driver::get().ok();
    let cards = driver.and_then(|driver| driver.devices().ok()).unwrap_or_default();
    let (mut usable, mut too_new, mut broken) = (None, None, None);
    for file in files {
        match Nvrtc::load(file) {
            Ok(nvrtc) => match driver.map_or(Ok(()), |driver| check_driver(nvrtc.version, driver.version)) {
                Ok(()) if cards.iter().filter_map(|card| card.compute_capability).all(|card| nvrtc.supports(card)) => {
                    return Ok(nvrtc);
                }
                Ok(()) => usable = usable.or(Some(nvrtc)),
                Err(error) => too_new = too_new.or(Some(error)),
            },
            // A bare name that does not load is merely absent.
            Err(reason) if file.components().count() > 1 => broken = broken.or(Some(reason)),
            Err(_) => {}
        }
    }
    let reason = broken.unwrap_or_else(|| format!("neither {} was found", NAMES.join(" nor ")));
    usable.ok_or_else(|| too_new.unwrap_or_else(|| Error::CompilerMissing { reason, help: install_help() }))
}

/// A driver runs machine code from any toolkit of its own major version or an earlier one.
pub(super) fn check_driver(compiler: (u32, u32), driver: (u32, u32)) -> Result<()> {
    if compiler.0 <= driver.0 {
        return Ok(());
    }
    Err(Error::CompilerIncompatible {
        version: compiler,
        reason: format!("is too new for the driver, which supports CUDA {}.{}", driver.0, driver.1),
        help: format!("update the NVIDIA driver, or {}", install_help()),
    })
}

pub(super) fn install_help() -> String {
    let package = match Driver::get() {
        Ok(driver) if driver.version.0 >= 13 => "'nvidia-cuda-nvrtc==13.*'",
        _ => "nvidia-cuda-nvrtc-cu12",
    };
    // Neither of Windows' shells expands a tilde for pip, and one of them keeps single quotes.
    let (package, target, library) = match env::var(HOME) {
        Ok(home) if cfg!(windows) => {
            (package.replace('\'', "\""), format!("\"{home}/{PIP_TARGET}\""), "folder of DLLs")
        }
        _ => (package.into(), format!("~/{PIP_TARGET}"), "libnvrtc.so"),
    };
    format!("run `pip install {package} --upgrade --target {target}`, or set DWELL_NVRTC to a CUDA toolkit's {library}")
}

/// The folders to search, best first: toolkits and environments that the user has chosen, the environment that `program`
/// is installed in, then the usual places.
fn folders(variable: impl Fn(&str) -> Option<OsString>, program: Option<&Path>) -> Vec<PathBuf> {
    let path = |name: &str| variable(name).map(PathBuf::from);
    let toolkit = |root: PathBuf| IN_TOOLKIT.map(|folder| root.join(folder));
    let mut folders: Vec<_> = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(path).flat_map(toolkit).collect();
    folders.extend(["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(path).flat_map(|prefix| wheels(&prefix)));
    folders.extend(IN_CONDA.iter().filter_map(|folder| Some(path("CONDA_PREFIX")?.join(folder))));
    folders.extend(program.and_then(|program| program.ancestors().nth(2)).into_iter().flat_map(wheels));
    if cfg!(windows) {
        // uv puts a copy of the program on the path, which does not lead back to its environment.
        let defaults = ["uv/tools", "uv/data/tools"].map(|tools| Some(path("APPDATA")?.join(tools)));
        let tools = path("UV_TOOL_DIR").into_iter().chain(defaults.into_iter().flatten());
        folders.extend(tools.flat_map(|tools| wheels(&tools.join("dwell"))));
    }
    folders.extend(path(HOME).into_iter().flat_map(|home| wheels_in(home.join(PIP_TARGET))));
    let toolkits = [PathBuf::from("/usr/local/cuda"), PathBuf::from("/opt/cuda")];
    folders.extend(toolkits.into_iter().chain(children(Path::new("/usr/local"), "cuda-")).flat_map(toolkit));

    let user = path("PYTHONUSERBASE").or_else(|| Some(path(HOME)?.join(".local")));
    let programs = variable("PATH").unwrap_or_default();
    let on_path = env::split_paths(&programs).filter_map(|folder| Some(folder.parent()?.to_owned()));
    folders.extend(user.into_iter().chain(on_path).flat_map(|prefix| wheels(&prefix)));
    if cfg!(windows) {
        // Where `pip install --user` puts packages, and where installers put their DLLs.
        let users = path("APPDATA").into_iter().flat_map(|folder| children(&folder.join("Python"), "Python3"));
        folders.extend(users.flat_map(|python| wheels_in(python.join("site-packages"))));
        folders.extend(env::split_paths(&programs));
    }
    // A relative folder would load code from wherever the program happens to be started.
    folders.retain(|folder| folder.is_absolute());
    folders
}

/// Where pip puts NVRTC 13 and 12 under a Python prefix.
fn wheels(prefix: &Path) -> Vec<PathBuf> {
    if cfg!(windows) {
        return wheels_in(prefix.join("Lib/site-packages")).into();
    }
    let pythons = ["lib", "lib64"].into_iter().flat_map(|lib| children(&prefix.join(lib), "python3"));
    let sites = pythons.flat_map(|python| [python.join("site-packages"), python.join("dist-packages")]);
    sites.flat_map(wheels_in).collect()
}

/// The same, in a folder of packages.
fn wheels_in(site: PathBuf) -> [PathBuf; 2] {
    IN_SITE.map(|folder| site.join(folder))
}

/// The entries of `folder` whose names start with `prefix`, in falling order of name.
fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let matching = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = matching.map(|entry| entry.path()).collect();
    paths.sort_by(|a, b| b.cmp(a));
    paths
}

fn libraries_in(folder: &Path) -> Vec<PathBuf> {
    NAMES.iter().map(|name| folder.join(name)).filter(|file| file.exists()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn toolkits_come_before_the_wheels_of_an_environment_and_of_the_user() {
        let root = tempfile::tempdir().unwrap();
        let windows: &[_] = &[
            "CUDA_PATH/bin/x64/nvrtc64_130_0.dll",
            "VIRTUAL_ENV/Lib/site-packages/nvidia/cu13/bin/x86_64/nvrtc64_130_0.dll",
            "tool/Lib/site-packages/nvidia/cuda_nvrtc/bin/nvrtc64_120_0.dll",
            "UV_TOOL_DIR/dwell/Lib/site-packages/nvidia/cuda_nvrtc/bin/nvrtc64_120_0.dll",
            "APPDATA/uv/tools/dwell/Lib/site-packages/nvidia/cuda_nvrtc/bin/nvrtc64_120_0.dll",
            "USERPROFILE/.local/share/dwell/nvidia/cuda_nvrtc/bin/nvrtc64_120_0.dll",
            "APPDATA/Python/Python312/site-packages/nvidia/cuda_nvrtc/bin/nvrtc64_120_0.dll",
            "PATH/nvrtc64_120_0.dll",
        ];
        let unix = &[
            "CUDA_HOME/lib64/libnvrtc.so.12",
            "VIRTUAL_ENV/lib/python3.12/site-packages/nvidia/cu13/lib/libnvrtc.so.13",
            "CONDA_PREFIX/lib/libnvrtc.so.12",
            "tool/lib/python3.11/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
            "HOME/.local/share/dwell/nvidia/cu13/lib/libnvrtc.so.13",
            "HOME/.local/lib/python3.10/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
        ];
        let files = if cfg!(windows) { windows } else { unix };
        let expected: Vec<_> = files.iter().map(|file| root.path().join(file)).collect();
        for file in &expected {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, "").unwrap();
        }
        let variable = |name: &str| Some(root.path().join(name)).filter(|path| path.exists()).map(Into::into);
        let folders = folders(variable, Some(&root.path().join("tool/bin/dwell")));
        let ours = folders.iter().filter(|folder| folder.starts_with(&root));
        assert_eq!(ours.flat_map(|folder| libraries_in(folder)).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn the_folder_that_the_help_installs_into_is_searched() {
        let help = install_help();
        let target = help.split_once("--target ").and_then(|(_, rest)| rest.split_once('`')).expect(&help).0;
        let home = if cfg!(windows) { env::var(HOME).unwrap() } else { "/home/user".into() };
        let site = PathBuf::from(target.trim_matches('"').replacen("~/", &format!("{home}/"), 1));
        let folders = folders(|name| (name == HOME).then(|| home.clone().into()), None);
        assert!(folders.contains(&site.join(IN_SITE[1])), "{folders:?}");
    }

    #[test]
    fn only_a_newer_major_version_is_too_new_for_the_driver() {
        assert!(check_driver((12, 9), (12, 2)).is_ok());
        assert!(check_driver((12, 4), (13, 0)).is_ok());
        assert!(matches!(check_driver((13, 0), (12, 8)), Err(Error::CompilerIncompatible { .. })));
    }
}
