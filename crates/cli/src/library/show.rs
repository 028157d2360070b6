//! `dwell show`: what one model is, and whether Dwell can run it.

use std::path::{Path, PathBuf};

use dwell_engine::Task;
use dwell_model::{Entry, Library, Modelfile, Source};
use serde_json::Value;

use super::Details;
use crate::output::{self, Result};
use crate::progress::Progress;
use crate::units;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A name from `dwell list`, a path, or owner/repo[:QUANT], of which only the headers are fetched
    model: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result {
    let library = Library::from_environment();
    let (spec, listed) = match library.resolve(&args.model)? {
        Source::Path(path) => (path, None),
        Source::Listed(entry) => (entry.path.clone(), Some(entry)),
        Source::Hub(name) => (PathBuf::from(&name), library.list().into_iter().find(|entry| entry.name == name)),
    };
    let spec = listed.as_ref().map_or(spec, |entry| entry.path.clone());
    let mut progress = Progress::default();
    let opened = library.open_headers(&spec, &mut |download| progress.download(download));
    drop(progress);
    let (details, checkpoint) = match opened {
        Ok(checkpoint) => (Details::of(&checkpoint, &spec), Some(checkpoint)),
        // A damaged model is in the list, and what is wrong with it is the answer.
        Err(_) if listed.is_some() => (Details::read(&spec), None),
        Err(error) => return Err(error.into()),
    };
    let local = checkpoint.as_ref().filter(|it| !it.is_header_only()).map(|it| it.path());
    let entry = listed.or_else(|| library.list().into_iter().find(|entry| Some(&*entry.path) == local));
    let name = entry.as_ref().map_or(spec.to_string_lossy(), |entry| entry.name.as_str().into());
    let format = entry.as_ref().map(|it| it.container).or(checkpoint.as_ref().map(|it| it.container()));
    let modelfile = checkpoint.as_ref().and_then(|it| it.modelfile()).cloned().unwrap_or_default();
    if args.json {
        let mut json = details.json(&name, entry.as_ref());
        json["format"] = format.map(|format| format.to_string().to_lowercase()).into();
        json["path"] = entry.as_ref().map(|it| &*it.path).or(local).map(Path::to_string_lossy).into();
        return output::line(json);
    }
    let identity = [("name", Some(name.to_string())), ("format", format.map(|format| format.to_string()))];
    for (label, value) in identity.into_iter().chain(rows(&details, entry.as_ref(), local, modelfile)) {
        if let Some(value) = value {
            output::line(format_args!("{label:14}{}", value.trim_end().replace('\n', &format!("\n{:14}", ""))))?;
        }
    }
    Ok(())
}

fn rows(
    details: &Details,
    entry: Option<&Entry>,
    local: Option<&Path>,
    modelfile: Modelfile,
) -> [(&'static str, Option<String>); 12] {
    let setting = |(name, value): (&String, &Value)| format!("{name} {value}");
    let settings = Vec::from_iter(modelfile.parameters.iter().map(setting)).join("\n");
    let store = entry.map(|entry| entry.store.to_string());
    let chats = |chats| if chats { "yes" } else { "no: it has no chat template, so it only continues text" }.into();
    [
        ("quantisation", details.quantization.clone()),
        ("architecture", details.architecture.clone()),
        ("parameters", details.parameters.map(units::parameters)),
        ("context", details.context_length.map(|tokens| units::count(tokens, "token"))),
        ("size", entry.map(|entry| units::bytes(entry.bytes as f64))),
        ("from", store.or(local.is_none().then(|| "Hugging Face, not yet downloaded".into()))),
        ("path", local.or(entry.map(|entry| &*entry.path)).map(|path| path.display().to_string())),
        ("system", modelfile.system),
        ("settings", Some(settings).filter(|text| !text.is_empty())),
        ("task", details.task.map(|task| task.name().into())),
        ("chats", details.chats.filter(|_| details.task == Some(Task::Generate)).map(chats)),
        ("runs", Some(details.problem.as_ref().map_or("yes".into(), |problem| format!("no: {problem}")))),
    ]
}
