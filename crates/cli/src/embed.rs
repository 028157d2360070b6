//! `dwell embed`: the embeddings of texts, or their scores for a query.

use std::path::{Path, PathBuf};
use std::time::Instant;

use dwell_engine::{EncodeOptions, Engine, EngineBuilder, Limit, Speculation, Task};

use crate::options::{DeviceOptions, LoadOptions, positive};
use crate::output::{self, Failure, Result};
use crate::run::is_model;
use crate::units::count;
use crate::{progress, text};

const EXAMPLES: &str = "\
Examples:
  dwell embed \"A cat sleeps.\" \"A kitten naps.\"
  dwell embed -m intfloat/e5-small-v2 --truncate < passages.txt > vectors.jsonl
  dwell embed --query \"Who sleeps?\" \"A cat sleeps.\" \"A dog barks.\"";

const DEFAULT_EMBEDDER: &str = "sentence-transformers/all-MiniLM-L6-v2";
const DEFAULT_RERANKER: &str = "cross-encoder/ms-marco-MiniLM-L6-v2";
/// The texts whose results are held before they are printed.
const BATCH: usize = 4096;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub(crate) struct Args {
    /// The texts. Each gives one line of JSON [default: the lines of standard input, unless --file is given]
    #[arg(value_name = "TEXT")]
    texts: Vec<String>,
    /// Take each line of this file as a text; - is standard input
    #[arg(short, long, value_name = "FILE", conflicts_with = "texts")]
    file: Option<PathBuf>,
    /// Rerank: print each text's relevance to this query, in the texts' order
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    query: Option<String>,
    /// Keep only the first N numbers of each embedding
    #[arg(long, value_name = "N", conflicts_with = "query", value_parser = positive)]
    dimensions: Option<usize>,
    /// Scale embeddings to a length of 1, and give scores from 0 to 1 instead of logits [default: from the model]
    #[arg(long, value_name = "BOOL")]
    normalize: Option<bool>,
    /// Cut off a text that is too long, instead of failing
    #[arg(long)]
    truncate: bool,
    /// Context size: the most tokens of a text [default: from the model]
    #[arg(short, long, value_name = "N", value_parser = positive)]
    ctx: Option<usize>,
    /// An embedding model or, with --query, a reranker, named as for `dwell run` [default: all-MiniLM-L6-v2, or
    /// ms-marco-MiniLM-L6-v2]
    #[arg(short, long, help_heading = "Model")]
    model: Option<PathBuf>,
    #[command(flatten)]
    load: LoadOptions,
    #[command(flatten)]
    device: DeviceOptions,
}

pub(crate) fn run(args: &Args) -> Result {
    args.device.check()?;
    if let Some(name) = args.texts.first().filter(|first| args.model.is_none() && is_model(first.as_ref())) {
        progress::warning(&format!("{name} is taken as a text, not as the model\nhelp: use `dwell embed -m {name}`"));
    }
    let lines =
        args.texts.is_empty().then(|| text::read(args.file.as_deref().unwrap_or(Path::new("-")))).transpose()?;
    let texts = Vec::from_iter(args.texts.iter().map(String::as_str).chain(lines.iter().flat_map(|all| all.lines())));
    if texts.is_empty() {
        return Err(Failure::Error(
            "there is no text\nhelp: give texts as arguments, or one on each line of the input".into(),
        ));
    }
    let (task, default) =
        if args.query.is_some() { (Task::Rerank, DEFAULT_RERANKER) } else { (Task::Embed, DEFAULT_EMBEDDER) };
    let model = args.load.open(args.model.as_deref().unwrap_or(Path::new(default)), None, Speculation::Off)?;
    model.task().check(task)?;
    let mut engine = args.device.load(args.ctx.into_iter().fold(Engine::builder(&model), EngineBuilder::context))?;

    let (started, limit) =
        (Instant::now(), if args.truncate { Limit::Truncate } else { Limit::Refuse }(engine.context()));
    let input = |(index, text): (usize, &&str)| {
        let input = match &args.query {
            Some(query) => model.rerank_input(query, text, limit),
            None => model.embedding_input(text, limit),
        };
        input.map_err(|error| Failure::Error(format!("text {}: {error}", index + 1)))
    };
    let inputs = texts.iter().enumerate().map(input).collect::<Result<Vec<_>>>()?;
    let options = args.dimensions.into_iter().fold(EncodeOptions::default(), EncodeOptions::dimensions);
    let options = args.normalize.into_iter().fold(options, EncodeOptions::normalize);
    for batch in inputs.chunks(BATCH) {
        for values in engine.encode(batch.into(), &options)? {
            let json =
                if task == Task::Rerank { serde_json::to_string(&values[0]) } else { serde_json::to_string(&values) };
            output::line(json.expect("numbers are JSON"))?;
        }
    }
    let (tokens, seconds) = (inputs.iter().map(|input| input.tokens().len()).sum(), started.elapsed().as_secs_f64());
    let (texts, tokens) = (count(texts.len(), "text"), count(tokens, "token"));
    progress::note(format_args!("{texts}, {tokens} in {seconds:.2} s on {}", engine.device()));
    Ok(())
}
