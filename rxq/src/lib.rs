//! The receive trait, and what all receivers share: posted buffers, rules, filtering, software RSS and sleeping.
//!
//! This is an inner package of pollmode. Depend on `pollmode`, which exports the stable part.

mod buffers;
mod classifier;
mod filter;
mod ops;
mod parent;
mod policy;
mod qinq;
mod redirect;
mod requeued;
mod sleep;
mod source;
mod split;

pub use buffers::{RxBuffer, RxBuffers};
pub use filter::{MAX_MACS, MacFilter};
pub use ops::{Receive, Silence};
pub use parent::{PARENT_BURST, spread};
pub use policy::{Fragments, Policy};
pub use qinq::Qinq;
pub use redirect::{Progress, Redirect, Targets};
pub use sleep::{Sleeper, Waker};
pub use source::{QueueState, Source, regroup};
