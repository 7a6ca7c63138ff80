//! Making raw Ethernet queues, and taking them from error back to work.

use std::sync::Arc;

use pollmode_mbuf::{Caches, DropReason, Ledger};
use rdma_sys::ibv_qp_cap;
use rdma_sys::ibv_wq_state::IBV_WQS_RDY;

use crate::object::completion::CompletionQueue;
use crate::object::queue_pair::Kind;
use crate::{
    Inlet, MemoryRegion, QueuePair, Receiver, Result, RingShape, Sender, SenderShape, State,
    WorkQueue,
};

const NO_QUEUES: ibv_qp_cap = ibv_qp_cap {
    max_send_wr: 0,
    max_recv_wr: 0,
    max_send_sge: 0,
    max_recv_sge: 0,
    max_inline_data: 0,
};

impl Receiver {
    /// Makes a filled Ethernet queue on `port`, with a queue pair of its own.
    pub fn plain(region: &Arc<MemoryRegion>, port: u8, shape: RingShape) -> Result<Self> {
        let completions = CompletionQueue::new(&region.domain.context, shape.requests, true)?;
        let mut limits = ibv_qp_cap {
            max_recv_wr: shape.requests as u32,
            max_recv_sge: shape.segments as u32,
            ..NO_QUEUES
        };
        let pair =
            QueuePair::new(&region.domain, port, Kind::Ethernet, [&completions; 2], &mut limits)?;
        let mut receiver = Self::new(Inlet::Plain(pair), completions, region, shape, 0);
        receiver.start(&mut Caches::default()).map(|()| receiver)
    }

    /// Makes a filled queue that can be the child of an RSS parent.
    pub fn child(region: &Arc<MemoryRegion>, shape: RingShape) -> Result<Self> {
        let completions = CompletionQueue::new(&region.domain.context, shape.requests, true)?;
        let queue = WorkQueue::new(
            &region.domain,
            &completions,
            shape.requests as u32,
            shape.segments as u32,
        )?;
        let mut receiver = Self::new(Inlet::Child(Arc::new(queue)), completions, region, shape, 0);
        receiver.start(&mut Caches::default()).map(|()| receiver)
    }

    /// Takes an Ethernet queue through error and reset back to work. What it held is counted as lost.
    #[cold]
    pub fn recover(&mut self, caches: &mut Caches, ledger: &Ledger) -> Result<()> {
        self.halt(ledger, |_| ledger.dropped(DropReason::DeviceError, 1));
        self.reset()?;
        self.start(caches)
    }

    fn start(&mut self, caches: &mut Caches) -> Result<()> {
        match self.inlet() {
            Inlet::Plain(pair) => pair.move_to(State::Init)?,
            // Not after posting: mlx5 clears the ring on the way here.
            Inlet::Child(queue) => queue.move_to(IBV_WQS_RDY)?,
        }
        self.restart(caches);
        match self.inlet() {
            Inlet::Plain(pair) => pair.move_to(State::ReadyToReceive),
            Inlet::Child(_) => Ok(()),
        }
    }
}

impl Sender {
    /// Makes an Ethernet queue on `port` that is ready to send.
    pub fn ethernet(region: &Arc<MemoryRegion>, port: u8, shape: SenderShape) -> Result<Self> {
        let completions = CompletionQueue::new(&region.domain.context, shape.requests, false)?;
        let mut limits = ibv_qp_cap {
            max_send_wr: shape.requests as u32,
            max_send_sge: shape.segments as u32,
            max_inline_data: shape.inline as u32,
            ..NO_QUEUES
        };
        let pair =
            QueuePair::new(&region.domain, port, Kind::Ethernet, [&completions; 2], &mut limits)?;
        let shape =
            SenderShape { inline: shape.inline.min(limits.max_inline_data as usize), ..shape };
        let mut sender = Self::new(pair, completions, region, shape, true);
        sender.start().map(|()| sender)
    }

    /// Takes an Ethernet queue through error and reset back to work. What was in flight is counted as lost.
    #[cold]
    pub fn recover(&mut self, caches: &mut Caches, ledger: &Ledger) -> Result<()> {
        self.halt(DropReason::DeviceError, caches, ledger);
        self.pair.move_to(State::Reset)?;
        self.start()
    }

    fn start(&mut self) -> Result<()> {
        for state in [State::Init, State::ReadyToReceive, State::ReadyToSend] {
            self.pair.move_to(state)?;
        }
        self.restart();
        Ok(())
    }
}
