//! What the loader asks of a model.

use std::collections::BTreeMap;
use std::fmt;

/// How a model is filed, which decides the names of its settings and tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Container {
    /// A GGUF file.
    Gguf,
    /// Safetensors beside a `config.json`.
    Safetensors,
}

/// One of a model's settings.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// A number of any type.
    Number(f64),
    /// True or false.
    Flag(bool),
    /// A string.
    Text(String),
    /// An array.
    List(Vec<Value>),
    /// A JSON object, whose members have keys of their own.
    Table,
}

/// Short and on one line, for messages.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Flag(flag) => write!(f, "{flag}"),
            Self::Text(text) => match text.char_indices().nth(200) {
                Some((end, _)) => write!(f, "{:?}...", &text[..end]),
                None => write!(f, "{text:?}"),
            },
            Self::List(_) => f.write_str("[..]"),
            Self::Table => f.write_str("{..}"),
        }
    }
}

impl From<f64> for Value {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

impl From<i32> for Value {
    fn from(number: i32) -> Self {
        Self::Number(number.into())
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Flag(flag)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

/// A model's settings and the names of its tensors. Implement it to load a circuit from your own reader of files.
pub trait Source {
    /// How it is filed.
    fn container(&self) -> Container;

    /// The value of a GGUF key, or of a dotted path into `config.json`. JSON's `null` is `None`.
    fn value(&self, key: &str) -> Option<Value>;

    /// The names of all its tensors.
    fn tensor_names(&self) -> Vec<String>;

    /// A tensor's extents, outermost first. It is asked for only where no setting gives a size.
    fn tensor_shape(&self, _name: &str) -> Option<Vec<usize>> {
        None
    }

    /// The whole numbers of a GGUF array or a safetensors tensor, which may be too large for a [`Value`].
    fn integers(&self, _name: &str) -> Option<Vec<u64>> {
        None
    }

    /// Whether a tensor that no node reads is known to have no effect, as a bias of zeros has none.
    fn is_neutral(&self, _name: &str) -> bool {
        false
    }
}

/// A [`Source`] written out in code, to study a model without its files.
#[derive(Clone, Debug)]
pub struct Description {
    container: Container,
    values: BTreeMap<String, Value>,
    tensors: Vec<String>,
}

impl Description {
    /// A model with no settings and no tensors.
    pub fn new(container: Container) -> Self {
        Self { container, values: BTreeMap::new(), tensors: Vec::new() }
    }

    /// Sets a key.
    #[must_use]
    pub fn with(mut self, key: impl Into<String>, value: impl Into<Value>) -> Self {
        self.values.insert(key.into(), value.into());
        self
    }

    /// Adds tensors.
    #[must_use]
    pub fn with_tensors(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.tensors.extend(names.into_iter().map(Into::into));
        self
    }
}

impl Source for Description {
    fn container(&self) -> Container {
        self.container
    }

    fn value(&self, key: &str) -> Option<Value> {
        self.values.get(key).cloned()
    }

    fn tensor_names(&self) -> Vec<String> {
        self.tensors.clone()
    }
}
