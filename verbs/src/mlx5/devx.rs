//! Queue pairs that are made by talking to the firmware, in memory of our own.
#![expect(unsafe_code, reason = "calls libmlx5")]

use std::ffi::{CStr, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pollmode_mbuf::{Hugepages, Placement, Region};
use rdma_sys::{ibv_access_flags, ibv_context, ibv_device};

use super::command::{Command, NewQueuePair, Rings, Transition};
use super::dv::{self, LIBRARY, Ring};
use super::layout::{Block, Unit};
use crate::object::completion::CompletionQueue;
use crate::object::raw::Owned;
use crate::object::vendor;
use crate::{Context, DeviceInfo, Error, Event, ProtectionDomain, Result, State};

/// 268 ms. DPDK raised it from 14 after retries ran out under load.
const ACK_TIMEOUT: u8 = 16;
/// The doorbell record has a cache line to itself.
const RECORD_SIZE: usize = 64;

/// `struct mlx5dv_context_attr`.
#[repr(C)]
pub(super) struct OpenAttributes {
    pub(super) flags: u32,
    mask: u64,
}

pub(super) const WITH_DEVX: OpenAttributes = OpenAttributes { flags: 1, mask: 0 };

/// The start of `struct mlx5dv_devx_uar`.
#[repr(C)]
pub(super) struct Uar {
    pub(super) doorbell: *mut u8,
    pub(super) base: *mut u8,
    pub(super) page: u32,
}

type Run<T> = unsafe extern "C" fn(*mut c_void, *const u8, usize, *mut u8, usize) -> T;

/// A ConnectX-4 or later, opened for DevX. Clones are handles to the same one.
#[derive(Clone)]
pub struct DevxDevice {
    pub(super) domain: Arc<ProtectionDomain>,
    node: Option<u32>,
    time_format: u8,
    is_lost: Arc<AtomicBool>,
}

impl DevxDevice {
    /// Opens the device `name`.
    pub fn open(name: &str) -> Result<Self> {
        type Open = unsafe extern "C" fn(*mut ibv_device, &OpenAttributes) -> *mut ibv_context;
        dv::require_mlx5(&*Context::open(name)?)?;
        // SAFETY: this is its declaration, and it returns what `ibv_open_device` would.
        let context = unsafe {
            let open = vendor::function::<Open>(LIBRARY, c"mlx5dv_open_device")?;
            Context::open_with(name, "mlx5dv_open_device", |device| open(device, &WITH_DEVX))?
        };
        let node =
            DeviceInfo::all()?.iter().find(|device| device.name == name).and_then(DeviceInfo::node);
        let time_format = match query(&context, Command::query_roce()?) {
            // With RoCE turned off, there may be no such capabilities.
            Err(Error::Firmware { .. }) => 0,
            roce => roce?.time_format(),
        };
        let domain = ProtectionDomain::new(&context)?;
        Ok(Self { domain, node, time_format, is_lost: Arc::default() })
    }

    /// Whether it has failed, was removed or has overrun a completion queue. It must then be opened anew.
    pub fn is_lost(&self) -> bool {
        while let Some(event) = self.domain.context.next_event() {
            let is_fatal = matches!(event, Event::DeviceFailed | Event::CompletionQueueFailed(_));
            self.is_lost.fetch_or(is_fatal, Ordering::Relaxed);
        }
        self.is_lost.load(Ordering::Relaxed)
    }

    fn context(&self) -> *mut ibv_context {
        self.domain.context.raw()
    }
}

/// Sends the firmware a `command` that only asks, and returns it with its reply.
pub(super) fn query(context: &Context, command: Command) -> Result<Command> {
    assert!(command.name.starts_with("QUERY_"));
    // SAFETY: the function takes a context, and a query changes nothing.
    unsafe { run(c"mlx5dv_devx_general_cmd", context.raw().cast(), command) }
}

/// Makes an object of libmlx5.
///
/// # Safety
/// `make` is given the function `names[0]`, which is an `F`, and returns what that made. `names[1]` destroys it.
unsafe fn own<F, T, Status>(
    names: [&'static CStr; 2],
    make: impl FnOnce(F) -> *mut T,
) -> Result<Owned<T, Status>> {
    // SAFETY: the caller's promise. What is made from the object is dropped before it.
    unsafe {
        let create = vendor::function(LIBRARY, names[0])?;
        let destroy = vendor::function(LIBRARY, names[1])?;
        Owned::new(names[0].to_str().unwrap_or_default(), make(create), destroy)
    }
}

/// The sizes of a queue pair's rings. Each is a power of two, or 0 for no such ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DevxRings {
    /// The 64-byte blocks in the send ring, at most 32768.
    pub send_blocks: usize,
    /// The requests in the receive ring, at most 32768.
    pub receives: usize,
    /// The buffers that each of those has room for.
    pub receive_segments: usize,
}

impl DevxRings {
    fn receive_stride(self) -> usize {
        self.receive_segments.saturating_mul(size_of::<Unit>())
    }

    /// The offsets of the send ring and of the doorbell record, and the size of it all.
    pub(super) fn layout(self) -> [usize; 3] {
        let send = self.receives * self.receive_stride();
        let record = (send + self.send_blocks * size_of::<Block>()).next_multiple_of(RECORD_SIZE);
        [send, record, record + RECORD_SIZE]
    }

    /// Everything about the rings that is known before anything is allocated.
    fn describe(self) -> Rings {
        Rings {
            uar_page: 0,
            page_size: rustix::param::page_size(),
            send: (self.send_blocks > 0).then_some((self.send_blocks, 0)),
            receive: (self.receives > 0).then_some((self.receives, self.receive_stride(), 0)),
            memory: (0, 0),
            record: (0, 0),
        }
    }
}

/// What a queue pair with rings owns, in the order in which it is given back.
pub(super) struct Backing {
    umem: Owned<u32>,
    block: Region,
    uar: Owned<Uar, ()>,
    /// For sending, and for receiving.
    pub(super) completions: [Option<Arc<CompletionQueue>>; 2],
    rings: DevxRings,
}

impl Backing {
    fn new(device: &DevxDevice, rings: DevxRings) -> Result<Self> {
        type Allocate = unsafe extern "C" fn(*mut ibv_context, u32) -> *mut Uar;
        type Register = unsafe extern "C" fn(*mut ibv_context, *mut u8, usize, u32) -> *mut u32;
        let queue = |entries, can_sleep| {
            (entries > 0)
                .then(|| CompletionQueue::new(&device.domain.context, entries, can_sleep))
                .transpose()
        };
        let completions = [queue(rings.send_blocks, false)?, queue(rings.receives, true)?];

        // SAFETY: these are their declarations, and the context is alive.
        let uar = |kind| unsafe {
            own([c"mlx5dv_devx_alloc_uar", c"mlx5dv_devx_free_uar"], |allocate: Allocate| {
                allocate(device.context(), kind)
            })
        };
        // A write-combining page if the host has those, and otherwise an uncached one.
        let uar = uar(0).or_else(|error| match error {
            Error::Call { errno: libc::EOPNOTSUPP | libc::EINVAL, .. } => uar(1).map_err(|_| error),
            _ => Err(error),
        })?;

        let [.., size] = rings.layout();
        let placement =
            Placement::new(Hugepages::Never, pollmode_mbuf::Backing::Private).on(device.node);
        let block = Region::new(size, placement)
            .map_err(|_| Error::Call { step: "mmap", errno: libc::ENOMEM })?;
        let access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
        // SAFETY: likewise, and the block is dropped after its registration.
        let umem = unsafe {
            own([c"mlx5dv_devx_umem_reg", c"mlx5dv_devx_umem_dereg"], |register: Register| {
                register(device.context(), block.base().as_ptr(), size, access)
            })?
        };
        Ok(Self { umem, block, uar, completions, rings })
    }

    fn describe(&self) -> Result<Rings> {
        let number = |side: usize| {
            self.completions[side]
                .as_deref()
                .map_or(Ok(0), |queue| dv::of_completions(queue).map(|queue| queue.number))
        };
        let (sent, received, sizes) = (number(0)?, number(1)?, self.rings.describe());
        // SAFETY: both are alive, and never change. A umem begins with its id.
        let (uar_page, umem) = unsafe { ((*self.uar.get()).page, *self.umem.get()) };
        Ok(Rings {
            uar_page,
            send: sizes.send.map(|(blocks, _)| (blocks, sent)),
            receive: sizes.receive.map(|(requests, stride, _)| (requests, stride, received)),
            memory: (umem, 0),
            record: (umem, self.rings.layout()[1] as u64),
            ..sizes
        })
    }

    /// Where its parts are, as libmlx5 says it of a verbs queue pair.
    pub(super) fn locate(&self) -> dv::Qp {
        let (start, [send, record, _], rings) =
            (self.block.base().as_ptr(), self.rings.layout(), self.rings);
        dv::Qp {
            #[expect(clippy::cast_ptr_alignment, reason = "the offset is a multiple of 64")]
            record: start.wrapping_add(record).cast::<u32>(),
            send: Ring {
                start: start.wrapping_add(send),
                count: rings.send_blocks as u32,
                stride: size_of::<Block>() as u32,
            },
            receive: Ring {
                start,
                count: rings.receives as u32,
                stride: rings.receive_stride() as u32,
            },
            // SAFETY: the UAR is alive, and never changes.
            doorbell: unsafe { (*self.uar.get()).doorbell },
            ..dv::Qp::default()
        }
    }
}

/// A force-loopback RC queue pair, made with DevX. Its peer is another on the same device.
///
/// The firmware judges each transition, and an [`Error::Firmware`] gives its reason.
pub struct DevxQueuePair {
    object: Owned<c_void>,
    pub(super) backing: Option<Backing>,
    number: u32,
    _device: DevxDevice,
}

impl DevxQueuePair {
    /// One with rings, in one block of memory near the device, and with completion queues and a doorbell.
    pub fn new(device: &DevxDevice, rings: DevxRings) -> Result<Self> {
        // Sizes are judged before anything is allocated for them.
        let sizes = NewQueuePair { rings: Some(rings.describe()), ..NewQueuePair::default() };
        Command::create(&sizes)?;
        let [send_offset, record_offset, _] = rings.layout();
        if record_offset == 0
            || (rings.send_blocks > 0 && !send_offset.is_multiple_of(size_of::<Block>()))
        {
            return Err(Error::Unsupported {
                what: "a queue pair needs a ring, and a receive ring before a send ring needs 64 bytes",
                instead: "ask for at least four receives, or for a firmware-managed one",
            });
        }
        Self::create(device, Some(Backing::new(device, rings)?))
    }

    /// One with no rings, which the firmware drives.
    pub fn firmware_managed(device: &DevxDevice) -> Result<Self> {
        Self::create(device, None)
    }

    fn create(device: &DevxDevice, backing: Option<Backing>) -> Result<Self> {
        let rings = backing.as_ref().map(Backing::describe).transpose()?;
        let mut command = Command::create(&NewQueuePair {
            domain: dv::of_domain(&device.domain)?.number,
            time_format: device.time_format,
            rings,
            ..NewQueuePair::default()
        })?;
        // SAFETY: these are their declarations. All that the command names outlives the object.
        let object = unsafe {
            own([c"mlx5dv_devx_obj_create", c"mlx5dv_devx_obj_destroy"], |create| {
                call(create, device.context().cast(), &mut command)
            })
        };
        Ok(Self {
            object: object.map_err(|error| command.explain(error))?,
            backing,
            number: command.created(),
            _device: device.clone(),
        })
    }

    /// The number by which its peer knows it.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Goes from reset to INIT.
    pub fn init(&self) -> Result<()> {
        self.modify(Transition::Init)
    }

    /// Goes from INIT to RTR, with the queue pair numbered `peer` at the other end.
    pub fn ready_to_receive(&self, peer: u32) -> Result<()> {
        self.modify(Transition::ReadyToReceive(peer))
    }

    /// Goes from RTR to RTS.
    pub fn ready_to_send(&self) -> Result<()> {
        self.modify(Transition::ReadyToSend(ACK_TIMEOUT))
    }

    /// Takes both this and `peer` from reset to RTS, a step at a time.
    pub fn connect(&self, peer: &Self) -> Result<()> {
        self.init().and_then(|()| peer.init())?;
        self.ready_to_receive(peer.number).and_then(|()| peer.ready_to_receive(self.number))?;
        self.ready_to_send().and_then(|()| peer.ready_to_send())
    }

    /// Goes to ERROR.
    pub fn disconnect(&self) -> Result<()> {
        self.modify(Transition::Error)
    }

    /// Goes to reset.
    pub fn reset(&self) -> Result<()> {
        self.modify(Transition::Reset)
    }

    /// Asks the firmware for its state.
    pub fn query(&self) -> Result<State> {
        self.run(c"mlx5dv_devx_obj_query", Command::query(self.number)?)
            .map(|command| command.state())
    }

    fn modify(&self, transition: Transition) -> Result<()> {
        self.run(c"mlx5dv_devx_obj_modify", Command::modify(self.number, transition)?).map(drop)
    }

    fn run(&self, function: &'static CStr, command: Command) -> Result<Command> {
        // SAFETY: both functions take an object, and no state makes the pair touch a buffer that is not posted.
        unsafe { run(function, self.object.get(), command) }
    }
}

/// Sends `command` to the firmware, and returns it with its reply.
///
/// # Safety
/// `function` is a `Run<c_int>` that takes `target`, which is alive, and what the command does is sound.
unsafe fn run(
    function: &'static CStr,
    target: *mut c_void,
    mut command: Command,
) -> Result<Command> {
    // SAFETY: the caller's promise.
    let status = unsafe { call(vendor::function(LIBRARY, function)?, target, &mut command) };
    Error::check(command.name, status).map_err(|error| command.explain(error)).map(|()| command)
}

/// # Safety
/// As for [`run`].
unsafe fn call<T>(function: Run<T>, target: *mut c_void, command: &mut Command) -> T {
    let Command { input, reply, .. } = command;
    // SAFETY: the caller's promise.
    unsafe { function(target, input.as_ptr(), input.len(), reply.as_mut_ptr(), reply.len()) }
}

impl std::fmt::Debug for DevxDevice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DevxDevice").field("node", &self.node).finish_non_exhaustive()
    }
}

impl std::fmt::Debug for DevxQueuePair {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DevxQueuePair").field("number", &self.number).finish_non_exhaustive()
    }
}
