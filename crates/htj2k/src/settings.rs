//! The options that conversion and `bench` share.

use std::path::{Path, PathBuf};

use clap::ValueEnum;
use dwell_transcode::{ColorSpace, Container, Error, Htj2k, Jpeg, Options, Progression, Quality, Transcoder};
use serde::{Serialize, Serializer};

use crate::device::{Choice, Device};
use crate::source::read_whole;
use crate::timings::Timings;
use crate::{Result, report};

/// An image with more pixels keeps all the threads busy alone. Such ones go one at a time, which bounds the memory.
pub(crate) const LARGE_PIXELS: u64 = 32_000_000;
/// A JPEG file may have this many bytes for each pixel of `--max-megapixels`, which is twice what noise takes at the
/// highest quality, and at least so many in all.
const FILE_BYTES_PER_PIXEL: u64 = 8;
const MIN_FILE_LIMIT: u64 = 64 << 20;
const MAX_TABLES_BYTES: u64 = 16 << 20;

// The manifest holds these fields under their names.
#[derive(clap::Args, Serialize)]
pub(crate) struct Settings {
    /// Lossy, with this quantisation step (as in OpenJPH); 0.014 gives 0.9 to 1.8 times a JPEG's size
    #[arg(long, value_name = "S", help_heading = "Quality")]
    qstep: Option<f32>,
    /// Lossy, with this target PSNR against the decoded JPEG
    #[arg(long, value_name = "DB", conflicts_with = "qstep", help_heading = "Quality")]
    psnr: Option<f32>,
    /// Lossy, with an output of R times the size of each file or slide, within 5%
    #[arg(long, value_name = "R", conflicts_with_all = ["qstep", "psnr"], help_heading = "Quality")]
    ratio: Option<f32>,
    /// Keep the JPEG's YCbCr and chroma subsampling: smaller, but some readers show wrong colours
    #[arg(long, help_heading = "Quality")]
    pub(crate) keep_planes: bool,

    /// Output format [default: from the output's extension, else jph for a JPEG and dicom for a slide]
    #[arg(long, help_heading = "Layout")]
    pub(crate) format: Option<Format>,
    /// Preset for IIIF image servers: --tile 1024 --precinct 256 --rpcl --tlm --plt; for OpenJPEG add --tile 256
    ///
    /// OpenJPEG 2.5 gives flat grey for any region of HTJ2K that is not whole tiles. For a server that uses it, add
    /// --tile 256 (or the server's tile size), which mends requests on that grid. No layout mends other regions.
    #[arg(long, help_heading = "Layout")]
    iiif: bool,
    /// Wavelet decomposition levels
    #[arg(long, value_name = "N", default_value_t = 5, help_heading = "Layout")]
    levels: u32,
    /// Code block size
    #[arg(long, value_name = "WxH", value_parser = size, default_value = "64x64", help_heading = "Layout")]
    block: (u32, u32),
    /// Tile size [default: the whole image]
    #[arg(long, value_name = "WxH", value_parser = size, help_heading = "Layout")]
    tile: Option<(u32, u32)>,
    /// Precinct size [default: the whole resolution]
    #[arg(long, value_name = "WxH", value_parser = size, help_heading = "Layout")]
    precinct: Option<(u32, u32)>,
    /// Use RPCL progression order instead of LRCP (in lossless DICOM, the RPCL transfer syntax)
    #[arg(long, help_heading = "Layout")]
    rpcl: bool,
    /// Write TLM markers, with one tile-part for each resolution
    #[arg(long, help_heading = "Layout")]
    tlm: bool,
    /// Write PLT markers (packet lengths)
    #[arg(long, help_heading = "Layout")]
    plt: bool,

    /// Rotate the image by its EXIF orientation, which JPEG 2000 readers ignore
    #[arg(long, help_heading = "Input")]
    auto_orient: bool,
    /// Quantisation and Huffman tables for abbreviated JPEGs, as in TIFF's JPEGTables
    #[arg(long, value_name = "FILE", help_heading = "Input")]
    #[serde(serialize_with = "file_name")]
    tables: Option<PathBuf>,
    /// Override the JPEGs' colour space, if their markers are wrong or missing
    #[arg(long, value_name = "SPACE", help_heading = "Input")]
    color: Option<Color>,
    /// Reject JPEGs and TIFF scans larger than this
    #[arg(long, value_name = "N", default_value_t = Options::DEFAULT_MAX_PIXELS / 1_000_000, help_heading = "Input")]
    max_megapixels: u64,

    /// Device: auto, cpu, cuda[:N], vulkan[:N] or metal[:N]; auto uses CUDA only for large jobs
    #[arg(long, default_value = "auto", help_heading = "Device")]
    #[serde(skip)]
    device: Choice,
    /// CPU threads [default: one per core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024), help_heading = "Device")]
    #[serde(skip)]
    threads: Option<u16>,
    /// Print the time of each stage (slows the conversion)
    #[arg(long, help_heading = "Device")]
    #[serde(skip)]
    timings: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Format {
    /// A file with the colour space and metadata
    Jph,
    /// A bare codestream
    J2c,
    /// For a slide: a series with a file for each level
    Dicom,
    /// For a slide: one file that OpenSlide opens
    Svs,
}

impl Format {
    pub(crate) fn extension(self) -> &'static str {
        match self {
            Self::Jph => "jph",
            Self::J2c => "j2c",
            Self::Dicom => "dcm",
            Self::Svs => "svs",
        }
    }

    pub(crate) fn is_for_slides(self) -> bool {
        matches!(self, Self::Dicom | Self::Svs)
    }

    /// The format that a file's name asks for.
    pub(crate) fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "jph" => Some(Self::Jph),
            "j2c" | "j2k" | "jhc" => Some(Self::J2c),
            "dcm" => Some(Self::Dicom),
            "svs" => Some(Self::Svs),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Color {
    Ycbcr,
    Rgb,
    Cmyk,
    Ycck,
}

/// serde would refuse a name that is not UTF-8.
pub(crate) fn file_name<S: Serializer>(path: &Option<PathBuf>, to: S) -> std::result::Result<S::Ok, S::Error> {
    path.as_deref().map(Path::to_string_lossy).serialize(to)
}

fn size(text: &str) -> Result<(u32, u32)> {
    let (width, height) = text.split_once(['x', 'X', ',']).unwrap_or((text, text));
    width.parse().ok().zip(height.parse().ok()).ok_or("give a size such as 64x32, or 64 for a square".into())
}

/// The device, and what the command line says about every JPEG.
pub(crate) struct Context {
    pub(crate) device: Device,
    pub(crate) timings: Option<Timings>,
    tables: Option<Vec<u8>>,
    pub(crate) color: Option<ColorSpace>,
    max_file_bytes: u64,
}

/// Adds the file name, and the option that can help.
pub(crate) fn transcode_error(path: &Path, error: Error) -> String {
    match error {
        Error::TooLarge { .. } => report::with_path(path, format_args!("{error} (--max-megapixels)")),
        Error::MissingTable { .. } => report::with_path(path, format_args!("{error} (--tables)")),
        Error::Gpu { .. } => report::with_path(path, format_args!("{error}\nhelp: run again with --device cpu")),
        _ => report::with_path(path, error),
    }
}

impl Context {
    pub(crate) fn read(&self, image: &Path) -> Result<Vec<u8>> {
        read_whole(image, self.max_file_bytes, "if it is one image, raise --max-megapixels")
    }

    /// Times the batch's stages too, if that was asked for.
    pub(crate) fn batch(&self, transcoder: &Transcoder, jpegs: &[Jpeg<'_>]) -> Vec<dwell_transcode::Result<Htj2k>> {
        self.timings
            .as_ref()
            .map_or_else(|| transcoder.transcode_batch(jpegs), |timings| timings.batch(transcoder, jpegs))
    }

    pub(crate) fn jpeg<'a>(&'a self, bytes: &'a [u8]) -> Jpeg<'a> {
        let jpeg = Jpeg::new(bytes);
        let jpeg = self.tables.as_deref().map_or(jpeg, |tables| jpeg.tables(tables));
        self.color.map_or(jpeg, |color| jpeg.color_space(color))
    }

    /// By its header, or 0 if that cannot be read.
    pub(crate) fn pixels(&self, bytes: &[u8]) -> u64 {
        self.jpeg(bytes).info().map_or(0, |info| u64::from(info.width) * u64::from(info.height))
    }
}

impl Settings {
    pub(crate) fn check(&self) -> Result<()> {
        Transcoder::new(self.options(Format::J2c)).map(drop).map_err(|e| e.to_string())
    }

    /// Starts the threads, and the GPU if one is named.
    pub(crate) fn start(&self, format: Format) -> Result<Context> {
        let transcoder = Transcoder::new(self.options(format)).map_err(|e| e.to_string())?;
        let read = |path: &PathBuf| read_whole(path, MAX_TABLES_BYTES, "give a JPEG stream of tables alone");
        let tables = self.tables.as_ref().map(read).transpose()?;
        let color = self.color.map(|color| match color {
            Color::Ycbcr => ColorSpace::YCbCr,
            Color::Rgb => ColorSpace::Rgb,
            Color::Cmyk => ColorSpace::Cmyk,
            Color::Ycck => ColorSpace::Ycck,
        });
        let pool = rayon::ThreadPoolBuilder::new().num_threads(self.threads.map_or(0, usize::from));
        let started = pool.build_global();
        started.map_err(|e| format!("the threads cannot be started: {e}\nhelp: ask for fewer with --threads"))?;
        let max_file_bytes = self.max_pixels().saturating_mul(FILE_BYTES_PER_PIXEL).max(MIN_FILE_LIMIT);
        let device = match Device::new(self.device, transcoder.clone()) {
            // The first release had no use for a GPU here, so a script may name one that is not there.
            Err(error) if self.psnr.is_some() => {
                report::warning(&format!("--psnr works on the CPU, as the GPU cannot be used: {error}"));
                Device::new(Choice::Cpu, transcoder)?
            }
            device => device?,
        };
        Ok(Context { device, timings: self.timings.then(Timings::new), tables, color, max_file_bytes })
    }

    pub(crate) fn quality(&self) -> Quality {
        let lossy = self.qstep.map(Quality::Step).or(self.psnr.map(Quality::Psnr));
        lossy.or(self.ratio.map(Quality::Ratio)).unwrap_or_default()
    }

    /// Whether the step is searched for.
    pub(crate) fn is_search(&self) -> bool {
        self.psnr.or(self.ratio).is_some()
    }

    pub(crate) fn is_rpcl(&self) -> bool {
        self.rpcl || self.iiif
    }

    pub(crate) fn max_pixels(&self) -> u64 {
        self.max_megapixels.saturating_mul(1_000_000)
    }

    /// Those that decide the bytes of a slide's frames.
    pub(crate) fn fingerprint(&self) -> String {
        let Self { qstep, psnr, keep_planes, iiif, levels, block, tile, precinct, rpcl, tlm, plt, .. } = self;
        let ratio = self.ratio.map(|ratio| format!(" ratio {ratio}")).unwrap_or_default();
        format!("{:?}{ratio}", (qstep, psnr, keep_planes, iiif, levels, block, tile, precinct, rpcl, tlm, plt))
    }

    /// For a slide's frames of this size. A tile's own EXIF must not turn it.
    pub(crate) fn frame_options(&self, (width, height): (u32, u32)) -> Options {
        let options = self.options(Format::J2c).auto_orient(false);
        // PS3.5 section 10.18.1: with RPCL come TLM, and levels enough for a lowest resolution within 64 pixels.
        let enough = width.max(height).div_ceil(64).next_power_of_two().ilog2().min(16);
        if self.is_rpcl() { options.tlm(true).levels(self.levels.max(enough)) } else { options }
    }

    fn options(&self, format: Format) -> Options {
        let mut options = if self.iiif { Options::iiif() } else { Options::new() }
            .quality(self.quality())
            .container(if format == Format::Jph { Container::Jph } else { Container::Codestream })
            .levels(self.levels)
            .block(self.block.0, self.block.1)
            .keep_planes(self.keep_planes)
            .auto_orient(self.auto_orient)
            .max_pixels(self.max_pixels());
        if let Some((width, height)) = self.tile {
            options = options.tile(width, height);
        }
        if let Some((width, height)) = self.precinct {
            options = options.precinct(width, height);
        }
        if self.rpcl {
            options = options.progression(Progression::Rpcl);
        }
        options.tlm(self.tlm || self.iiif).plt(self.plt || self.iiif)
    }
}
