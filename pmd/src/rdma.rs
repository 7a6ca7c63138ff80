//! RDMA endpoints (reliable connections, UD and EFA's SRD), and DevX queue pairs. Endpoints move
//! bursts of a [`Pool`](crate::Pool)'s buffers with no copy, and need no [`Runtime`](crate::Runtime).
//!
//! ```no_run
//! use pollmode::rdma::{Adapter, RcEndpoint, RcSettings};
//! use pollmode::{Burst, Caches, Pool, PoolConfig};
//! # fn swap_with_peer(ours: pollmode::rdma::Address) -> pollmode::rdma::Address { ours }
//!
//! let (adapter, pool) = (Adapter::open("rxe0", 1, None)?, Pool::new(PoolConfig::new(1024))?);
//! let mut endpoint = RcEndpoint::new(&adapter, &pool, RcSettings::default(), |fault, _| eprintln!("{fault}"))?;
//! endpoint.reinit()?;
//! endpoint.connect(&swap_with_peer(endpoint.address()?))?;
//!
//! // Echo until the connection fails.
//! let (mut burst, mut caches) = (Burst::new(32), Caches::new([&pool]));
//! while endpoint.send(&mut burst, &mut caches).is_ok() {
//!     endpoint.receive(&mut burst, &mut caches);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub use pollmode_verbs::{
    Access, Adapter, Address, DatagramEndpoint, DatagramSettings, Depths, DevxDevice,
    DevxQueuePair, DevxRings, Error, ExposedRegion, Fault, Leftovers, Origin, RcEndpoint,
    RcSettings, RcStatus, Refused, Remote, State,
};
