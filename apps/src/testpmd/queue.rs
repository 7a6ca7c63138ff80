//! A port's queue in either direction, as the prompt names one.

use pollmode::{Port, PortConfig, Result};

/// One of a port's queues.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Queue {
    pub is_rx: bool,
    pub number: u16,
}

impl Queue {
    pub fn count(self, port: &PortConfig) -> u16 {
        if self.is_rx { port.rx_queues } else { port.tx_queues }
    }

    pub fn set_stopped(self, port: &Port, stopped: bool) -> Result<()> {
        if self.is_rx {
            port.set_rx_queue_stopped(self.number, stopped)
        } else {
            port.set_tx_queue_stopped(self.number, stopped)
        }
    }

    /// 0 stands for the default.
    pub fn set_depth(self, port: &mut PortConfig, depth: u32) {
        let (is_alone, depth) = (self.count(port) == 1, (depth > 0).then_some(depth));
        let (whole, own) = if self.is_rx {
            (&mut port.rx_depth, &mut port.rx_queue_depths)
        } else {
            (&mut port.tx_depth, &mut port.tx_queue_depths)
        };
        own.remove(&self.number);
        if is_alone {
            *whole = depth;
        } else {
            own.extend(depth.map(|depth| (self.number, depth)));
        }
    }
}
