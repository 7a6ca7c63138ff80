//! Single queues.

use pollmode::{PortConfig, QueueId};

use super::{Arguments, CommandError, CommandResult, Session, port, queue, stopped_port};
use crate::testpmd::queue::Queue;

pub fn named(port: &pollmode::Port, args: &Arguments<'_>) -> Result<Queue, CommandError> {
    Ok(Queue { is_rx: args.has("rxq"), number: queue(port, args)? })
}

pub fn switch(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let port = port(session, args)?;
    let (queue, stops) = (named(&port, args)?, args.has("stop"));
    queue.set_stopped(&port, stops).map_err(|error| {
        CommandError::new(format!("Please start port {} first", port.id()), error)
            .at(args.span("PORT"))
    })?;
    let id = QueueId::new(port.id(), queue.number);
    if queue.is_rx {
        // It is the user's from now on.
        session.disabled.retain(|route| route.rx != id);
    } else if !stops {
        session.enable_streams(|route| route.tx == id);
    }
    Ok(())
}

pub fn defer(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let port = stopped_port(session, args)?;
    let (queue, deferred) =
        (named(&port, args)?, &mut session.port_states.entry(port.id()).or_default().deferred);
    deferred.remove(&queue);
    deferred.extend(args.has("on").then_some(queue));
    Ok(())
}

/// As in DPDK, this takes effect when the queue is set up, or its port is started.
pub fn ring_size(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let (port, size) = (port(session, args)?, args.number("N") as u32);
    let (queue, mut trial) = (named(&port, args)?, session.runtime.config());
    queue.set_depth(&mut trial.ports[port.id()].1, size);
    // This thread is pinned, and may not use their CPUs.
    trial.workers.clear();
    pollmode::Plan::new(trial).map_err(|error| args.wrong("N", error))?;
    session.port_states.entry(port.id()).or_default().ring_sizes.insert(queue, size);
    Ok(())
}

pub fn set_up(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let port = port(session, args)?;
    let queue = named(&port, args)?;
    let Some(size) = session.port_states.entry(port.id()).or_default().ring_sizes.remove(&queue)
    else {
        return Ok(());
    };
    let headline = format!("Failed to setup {} queue", if queue.is_rx { "RX" } else { "TX" });
    let change = |config: &mut PortConfig| queue.set_depth(config, size);
    session.configure(&[port], change).map_err(|error| CommandError::new(headline, error))
}
