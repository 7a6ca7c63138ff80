//! Any input for the parsers that the public API reaches. Those of a driver are beside it.

mod headers;
mod reassembly;
mod texts;

use crate::driver::Backing;
use crate::{Hugepages, Pool, PoolConfig};

pub(crate) fn pool(count: u32, data_room: u16, backing: Backing) -> Pool {
    let mut config = PoolConfig::new(count);
    config.buffer_size = config.headroom + data_room;
    (config.placement.hugepages, config.placement.backing) = (Hugepages::Never, backing);
    Pool::new(config).unwrap()
}
