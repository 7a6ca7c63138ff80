//! One line of JSON each way. After that a capture sends batches: the copies lost so far and the number of
//! records, as two 64-bit words, and then the records. An empty batch is the last.

use std::io::{self, BufRead, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::capture::Selection;
use crate::service::printable;
use crate::{Error, ErrorKind, Result, flow};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    Stats,
    Reload,
    Capture(CaptureRequest),
}

/// Which packets to capture. The fields are those of a [`Selection`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CaptureRequest {
    /// The port's name.
    pub port: String,
    /// Those that it delivers.
    pub received: bool,
    /// Those that it sends.
    pub sent: bool,
    /// Those that it drops.
    pub dropped: bool,
    /// The text of a [`flow::Filter`], or none.
    pub filter: String,
    /// The most bytes of each.
    pub snaplen: u32,
}

impl CaptureRequest {
    /// All packets of `port`, whole.
    pub fn new(port: impl Into<String>) -> Self {
        let Selection { received, sent, dropped, snaplen, .. } = Selection::default();
        Self { port: port.into(), received, sent, dropped, filter: String::new(), snaplen }
    }

    pub(super) fn selection(&self) -> Result<Selection> {
        let filter =
            (!self.filter.is_empty()).then(|| self.filter.parse::<flow::Filter>()).transpose();
        let filter = filter.map_err(|error| Error::config(error).about("the filter"))?;
        let Self { received, sent, dropped, snaplen, .. } = *self;
        Ok(Selection { received, sent, dropped, pattern: Vec::new(), filter, snaplen })
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Reply<T> {
    Done(T),
    Wrong(String),
    Failed(String),
}

impl<T> Reply<T> {
    pub(super) fn of(outcome: Result<T>) -> Self {
        match outcome {
            Ok(value) => Self::Done(value),
            Err(error) if error.kind() == ErrorKind::Config => Self::Wrong(error.to_string()),
            Err(error) => Self::Failed(error.to_string()),
        }
    }

    pub(super) fn into_result(self) -> Result<T> {
        match self {
            Self::Done(value) => Ok(value),
            Self::Wrong(text) => Err(Error::config(text)),
            Self::Failed(text) => Err(Error::runtime(text)),
        }
    }
}

pub(super) fn send(mut out: impl Write, message: &impl Serialize) -> io::Result<()> {
    out.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

pub(super) fn receive<T: DeserializeOwned>(input: &mut impl BufRead) -> io::Result<T> {
    let mut line = Vec::new();
    input.read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}

/// Receives a message of a bounded size, whose text cannot steer a terminal.
pub(super) fn receive_untrusted<T: DeserializeOwned>(input: &mut impl BufRead) -> io::Result<T> {
    const MOST_BYTES: u64 = 64 << 20;
    fn escaped(value: Value) -> Value {
        match value {
            Value::String(text) => printable(&text).into(),
            Value::Array(items) => items.into_iter().map(escaped).collect(),
            Value::Object(entries) => {
                entries.into_iter().map(|(key, value)| (printable(&key), escaped(value))).collect()
            }
            other => other,
        }
    }
    Ok(serde_json::from_value(escaped(receive(&mut io::Read::take(input, MOST_BYTES))?))?)
}

#[test]
fn an_untrusted_reply_is_escaped() {
    let reply: Vec<String> = receive_untrusted(&mut &b"[\"a\\u001b[2J\"]\n"[..]).unwrap();
    assert_eq!(reply, ["a\\u{1b}[2J"]);
}
