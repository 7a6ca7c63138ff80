//! Telling when every input file has been forwarded, and whether any of it was lost.

use std::time::{Duration, Instant};

use super::{StreamReport, Wait, Workers};
use crate::base::error::refuse;
use crate::driver::Input;
use crate::{DropReason, Error, Phase, Port, QueueId, Result, Runtime};

/// How long replies get to come back, by default.
const LINGER: Duration = Duration::from_secs(1);

/// Watches for the moment when all input files have been read and every ring has drained.
#[derive(Debug)]
pub struct DrainWatch {
    ports: Vec<Port>,
    /// Those whose files the workers read.
    files: Vec<Port>,
    /// Those, and the rings that they may feed.
    inputs: Vec<Port>,
    timeout: Duration,
    linger: Duration,
    last: Option<Observation>,
    last_change: Instant,
    /// When the files were done, and how that went.
    end: Option<(Instant, Result<()>)>,
    /// The first loss of a port that a reload has removed.
    earlier_loss: Option<Error>,
}

/// The state of all that can wait, at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Observation {
    /// Grows whenever a packet moves.
    progress: u64,
    input: Input,
    has_unread: bool,
    /// The outputs that packets wait for, and why.
    awaited: Vec<(QueueId, DropReason)>,
    /// An output that was given up, and whose device still has packets.
    stranded: Option<QueueId>,
}

impl DrainWatch {
    /// Watches the files that `runtime`'s workers read. It is an error if none does, or if one never ends.
    ///
    /// An output that is merely slow is waited for as long as it takes. One whose link is down or that is
    /// stopped is waited for until nothing has moved for `timeout`, and then loses its share.
    pub fn new(runtime: &Runtime, timeout: Duration) -> Result<Self> {
        let plan = runtime.plan();
        let is_read = |port: &&Port| {
            plan.streams().any(|stream| stream.rx.is_some_and(|rx| rx.port == port.id()))
        };
        let (live, files): (Vec<_>, Vec<_>) = (runtime.ports().iter().filter(is_read).cloned())
            .partition(|port| port.info().input == Input::Live);
        if files.is_empty() {
            let cause = "no input file is being read, so there is no end to wait for";
            return refuse(cause, "receive from a file, or end after a time instead");
        }
        if let Some(info) = files.iter().map(Port::info).find(|info| info.input == Input::Endless) {
            let cause =
                format!("{} replays its file for ever, so there is no end to wait for", info.name);
            return refuse(cause, "replay it once, or end after a time instead");
        }
        let may_get_replies = live
            .iter()
            .map(|port| &plan.ports[port.id()].needs)
            .any(|needs| needs.rx_queues > 0 && !needs.is_internal);
        Ok(Self {
            ports: runtime.ports().to_vec(),
            inputs: files.clone(),
            files,
            timeout,
            linger: if may_get_replies { LINGER } else { Duration::ZERO },
            last: None,
            last_change: Instant::now(),
            end: None,
            earlier_loss: None,
        })
    }

    /// Sets how long to go on after the files' last packet, so that replies can come back. By default
    /// that is a second if the workers receive from a live port, and otherwise no time.
    pub fn set_linger(&mut self, linger: Duration) {
        self.linger = linger;
    }

    /// Whether all is forwarded. Call it again and again. It fails at the end if any packet of the files was
    /// lost, and at once if the rest can never be forwarded.
    pub fn is_drained(&mut self, workers: &Workers) -> Result<bool> {
        if self.end.is_none() {
            self.look(workers)?;
        }
        match &self.end {
            Some((since, verdict)) if since.elapsed() >= self.linger => {
                verdict.clone().map(|()| true)
            }
            _ => Ok(false),
        }
    }

    /// Fails if any packet that was read from the files was lost. Call it last, in case the run was cut short.
    pub fn check_for_loss(&self) -> Result<()> {
        if let Some((_, verdict)) = &self.end {
            return verdict.clone();
        }
        self.first_loss(|_| true).map_or(Ok(()), Err)
    }

    /// Takes over from the watch of before a reload, once the ports that it removed are closed.
    #[cfg(feature = "reload")]
    pub(crate) fn take_over(&mut self, earlier: &Self) {
        self.earlier_loss = earlier.first_loss(|port| port.info().phase == Phase::Closed);
    }

    fn first_loss(&self, is_meant: fn(&&Port) -> bool) -> Option<Error> {
        let sent = self.ports.iter().filter(is_meant).filter_map(Port::send_loss);
        let received = self.inputs.iter().filter(is_meant).filter_map(Port::receive_loss);
        self.earlier_loss.clone().or_else(|| sent.chain(received).next())
    }

    fn look(&mut self, workers: &Workers) -> Result<()> {
        let waits = |port: &&Port| workers.waits.of_port(port.id()) == Wait::Forever;
        self.inputs = self.ports.iter().filter(waits).cloned().collect();
        // The inputs first: a packet that is read meanwhile then shows in the reports.
        let input = self.files.iter().map(input_of).max().unwrap_or(Input::Ended);
        let reports = match workers.reports() {
            Ok(reports) => reports,
            Err(error) if workers.have_failed() => return Err(error),
            // The application is blocked, say in printing to a pager. That is waited for, like a slow output.
            Err(_) => {
                self.last = None;
                return Ok(());
            }
        };
        let streams = reports.into_iter().flat_map(|report| report.streams);
        let streams: Vec<_> = streams.filter(|stream| stream.wait == Wait::Forever).collect();
        let now = self.observe(input, &streams);
        if input == Input::Waiting && self.has_no_output_left(&streams) {
            self.check_for_loss()?;
        }
        // Workers answer at different moments, so one observation could miss a packet between two of
        // them. Two that agree cannot.
        let is_unchanged = self.last.replace(now.clone()).is_some_and(|last| last == now);
        let is_empty = now.awaited.is_empty() && !now.has_unread;
        if !is_unchanged || (input == Input::Waiting && now.awaited.is_empty()) {
            self.last_change = Instant::now();
        } else if input == Input::Ended && is_empty {
            let stranded = now.stranded.map(|tx| {
                Error::runtime(format!("transmit {tx} has not sent the last of the input"))
                    .with_remedy("bring its link up")
            });
            self.end =
                Some((Instant::now(), self.check_for_loss().and(stranded.map_or(Ok(()), Err))));
        } else if self.last_change.elapsed() > self.timeout {
            self.time_out(&now.awaited)?;
        }
        Ok(())
    }

    fn observe(&self, input: Input, streams: &[StreamReport]) -> Observation {
        let blocked = streams.iter().filter_map(|stream| stream.stream.tx.zip(stream.blocked_by));
        let (awaited, stranded): (Vec<_>, Vec<_>) =
            blocked.partition(|&(tx, why)| why == DropReason::QueueFull || !self.is_given_up(tx));
        // A rule may drop packets, or send them on, without a stream's knowing.
        let read =
            self.files.iter().map(|port| port.stats().rx).map(|rx| rx.packets + rx.total_dropped());
        Observation {
            progress: streams.iter().map(|stream| stream.progress).chain(read).sum(),
            input,
            has_unread: streams.iter().any(|stream| stream.has_input)
                || self.neglected_queue().is_some(),
            awaited,
            stranded: stranded.first().map(|&(tx, _)| tx),
        }
    }

    /// Whether all that the files feed has been given up, so that the rest of a pipe is not worth waiting for.
    fn has_no_output_left(&self, streams: &[StreamReport]) -> bool {
        let used = streams.iter().filter(|stream| stream.sent + stream.dropped > 0);
        let outputs = used.filter_map(|stream| stream.stream.tx);
        let mut outputs = outputs.filter(|tx| !self.ports[tx.port].is_internal()).peekable();
        outputs.peek().is_some() && outputs.all(|tx| self.is_given_up(tx))
    }

    fn is_given_up(&self, tx: QueueId) -> bool {
        self.ports[tx.port].file_output(tx.queue).is_given_up()
    }

    /// Gives up the outputs that are down. It fails if nothing outside the process could end the wait.
    fn time_out(&mut self, awaited: &[(QueueId, DropReason)]) -> Result<()> {
        let mut may_move = false;
        for &(tx, why) in awaited {
            let port = &self.ports[tx.port];
            if why != DropReason::QueueFull {
                port.file_output(tx.queue).time_out();
            }
            may_move |= why != DropReason::QueueFull || !port.is_internal();
        }
        if may_move {
            return Ok(());
        }
        let stuck = Error::runtime(format!(
            "no packet has moved for {:?}, and the input is not all forwarded",
            self.timeout
        ));
        Err(match (awaited.first(), self.neglected_queue()) {
            (Some((tx, _)), _) => stuck
                .with_remedy(format!("see that something takes the packets from transmit {tx}")),
            (None, Some(rx)) => {
                stuck.with_remedy(format!("see that receive {rx} is started and polled"))
            }
            (None, None) => stuck,
        })
    }

    fn neglected_queue(&self) -> Option<QueueId> {
        self.ports.iter().find_map(Port::neglected_queue)
    }
}

/// A port that has failed and stopped will read no more.
fn input_of(port: &Port) -> Input {
    let info = port.info();
    if info.failure.is_some() && info.phase != Phase::Started { Input::Ended } else { info.input }
}
