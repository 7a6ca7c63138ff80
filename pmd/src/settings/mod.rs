//! What a user says about a device and its port. Drivers read these, and they depend on no driver.

mod device_spec;
mod faults;
pub mod flow;
mod ids;
mod port;

pub use device_spec::DeviceSpec;
pub(crate) use faults::Chance;
pub use faults::Faults;
pub use ids::{PortId, QueueId};
pub use port::{PortConfig, QueueOffloads, Rss};
