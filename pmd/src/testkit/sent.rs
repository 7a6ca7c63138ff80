//! A frame that has left a bench.

use std::fmt;
use std::ops::Deref;

use crate::header::{Frame, Headers};

/// The bytes of a frame that an app sent. It compares with a [`Frame`] or with bytes, and a failed comparison
/// shows its headers.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Sent(pub(super) Vec<u8>);

impl Sent {
    /// Its headers.
    ///
    /// # Panics
    /// If they are malformed.
    #[track_caller]
    pub fn headers(&self) -> Headers<&[u8]> {
        Headers::parse(&self.0[..]).expect("the app sent a malformed frame")
    }
}

impl Deref for Sent {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl From<Sent> for Vec<u8> {
    fn from(sent: Sent) -> Self {
        sent.0
    }
}

impl PartialEq<Frame<'_>> for Sent {
    fn eq(&self, frame: &Frame<'_>) -> bool {
        self.0 == frame.to_vec()
    }
}

impl PartialEq<Vec<u8>> for Sent {
    fn eq(&self, bytes: &Vec<u8>) -> bool {
        self.0 == *bytes
    }
}

impl fmt::Debug for Sent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Headers::parse(&self.0[..]) {
            Ok(headers) => write!(f, "{} bytes, {headers:?}", self.len()),
            Err(fault) => write!(f, "{} bytes, {fault}: {:02x?}", self.len(), self.0),
        }
    }
}
