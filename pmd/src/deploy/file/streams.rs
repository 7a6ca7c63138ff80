//! From the directions of the forwards to streams, and the fan-outs that feed them.

use super::forward::End;
use super::node::{Located, Node};
use super::port::PortDraft;
use super::shares;
use crate::limits::MAX_MATCHES;
use crate::plan::{Branch, FanOutPlan, Leg, Spread};
use crate::{PortId, QueueId, Stream};

/// The streams that must be on one worker.
pub(super) struct StreamGroup {
    /// Their receive queue or, with none, their transmit queue.
    pub(super) queue: QueueId,
    /// Each with the first forward that feeds it.
    pub(super) streams: Vec<(Stream, usize)>,
}

/// The forwards that have been read, by their inputs.
#[derive(Default)]
pub(super) struct Inputs(Vec<Input>);

/// A port that is received from, or else a forward that generates.
#[derive(Default)]
struct Input {
    port: Option<PortId>,
    plan: FanOutPlan,
    /// The streams of each of its queues.
    outputs: Vec<Output>,
}

#[derive(Clone, Copy)]
struct Output {
    port: Option<PortId>,
    forward: usize,
    /// Whether it runs no mode, so that other forwards can send through it.
    is_shared: bool,
}

impl Inputs {
    /// Adds one direction of the forward `table`, and notes in `ports` which of them receive.
    pub(super) fn connect(
        &mut self,
        ports: &mut [PortDraft<'_>],
        [from, to]: [&[End<'_>]; 2],
        branch: &Branch,
        table: Node<'_>,
    ) -> Located<()> {
        let is_shared = table.get("mode").and_then(Node::text).is_none_or(|mode| mode == "io");
        let output = |port| Output { port, forward: branch.forward, is_shared };
        let mut outputs = Vec::new();
        for &(port, _) in to {
            outputs.push((output(Some(port)), shares::read(table, &ports[port].entry.name)?));
        }
        if from.is_empty() {
            self.0.push(Input {
                outputs: outputs.into_iter().map(|(output, _)| output).collect(),
                ..Input::default()
            });
            return Ok(());
        } else if to.is_empty() {
            outputs.push((Output { is_shared: false, ..output(None) }, shares::read(table, "")?));
        }
        for &(port, node) in from {
            if !std::mem::replace(&mut ports[port].receives, true) {
                self.0.push(Input { port: Some(port), ..Input::default() });
            }
            let input =
                self.0.iter_mut().find(|input| input.port == Some(port)).expect("it receives");
            input.check_room(node, branch.forward)?;
            let outputs =
                outputs.iter().map(|&(output, share)| (input.position_of(output), share)).collect();
            input.plan.branches.push(Branch { outputs, ..branch.clone() });
        }
        Ok(())
    }

    /// Makes the streams, and notes in `ports` how many send on each.
    pub(super) fn into_streams(
        self,
        ports: &mut [PortDraft<'_>],
    ) -> (Vec<StreamGroup>, Vec<FanOutPlan>) {
        let (mut groups, mut fan_outs) = (Vec::new(), Vec::new());
        for input in self.0 {
            let Some(from) = input.port else {
                for (port, forward) in
                    input.outputs.iter().filter_map(|output| Some((output.port?, output.forward)))
                {
                    for _ in 0..ports[port].queues {
                        let queue = next_queue(ports, port);
                        groups.push(StreamGroup {
                            queue,
                            streams: vec![(Stream::new(None, queue), forward)],
                        });
                    }
                }
                continue;
            };
            let legs: Vec<_> = (0..input.outputs.len())
                .map(|position| input.leg(position, fan_outs.len()))
                .collect();
            for queue in (0..ports[from].queues).map(|queue| QueueId::new(from, queue)) {
                let stream = |(output, &leg): (&Output, _)| {
                    let tx = output.port.map(|port| next_queue(ports, port));
                    (Stream { leg, ..Stream::new(queue, tx) }, output.forward)
                };
                groups.push(StreamGroup {
                    queue,
                    streams: input.outputs.iter().zip(&legs).map(stream).collect(),
                });
            }
            fan_outs.extend(legs[0].map(|_| input.plan));
        }
        (groups, fan_outs)
    }
}

impl Input {
    /// Whether `forward` too can receive from the port that `node` names.
    fn check_room(&self, node: Node<'_>, forward: usize) -> Located<()> {
        let name = node.text().unwrap_or_default();
        if self.plan.branches.iter().any(|earlier| earlier.forward == forward) {
            let cause = format!("both directions of this forward receive from port `{name}`");
            return node.refuse(cause, "leave `bidirectional` out, or name the port at one end");
        } else if self
            .plan
            .branches
            .iter()
            .any(|earlier| earlier.filter.is_none() && !earlier.is_copy)
        {
            let cause = format!(
                "an earlier forward takes all that port `{name}` receives, so this one would get nothing"
            );
            return node.refuse(cause, "give that one a `match`, or `copy = true`");
        } else if self.plan.branches.len() == MAX_MATCHES {
            let cause = format!("port `{name}` can be in the `from` of {MAX_MATCHES} forwards");
            return node.refuse(cause, "join their matches with `or`");
        }
        Ok(())
    }

    fn position_of(&mut self, output: Output) -> usize {
        let is_same =
            |other: &Output| other.is_shared && output.is_shared && other.port == output.port;
        self.outputs.iter().position(is_same).unwrap_or_else(|| {
            self.outputs.push(output);
            self.outputs.len() - 1
        })
    }

    /// `None` if the input needs no fan-out.
    fn leg(&self, position: usize, fan_out: usize) -> Option<Leg> {
        match &self.plan.branches[..] {
            [only] if only.is_plain() => (only.outputs.len() > 1).then(|| Leg {
                fan_out,
                takes_any: only.spread != Spread::Copy,
                is_standby: only.outputs[position].1.is_standby,
            }),
            _ => Some(Leg { fan_out, takes_any: false, is_standby: false }),
        }
    }
}

/// Streams take a port's transmit queues in turn, and share them when there are too few.
fn next_queue(ports: &mut [PortDraft<'_>], port: PortId) -> QueueId {
    let queue = ports[port].senders % usize::from(ports[port].queues);
    ports[port].senders += 1;
    QueueId::new(port, queue as u16)
}
