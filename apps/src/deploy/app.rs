//! testpmd's modes for a deployment, and their settings under `[app]`.

use std::net::Ipv4Addr;
use std::num::NonZeroU32;
use std::sync::Arc;

use clap::ValueEnum;
use pollmode::deploy::{Assignment, Loader, Role};
use pollmode::{Burst, Context, Forward};
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::modes::{CsumSettings, FrameSettings, Mode, StreamSettings, Verbose, Verbosity};

/// The keys are testpmd's flags.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct App {
    tx_first: bool,
    txpkts: Segments,
    #[serde(deserialize_with = "pair")]
    tx_ip: [Ipv4Addr; 2],
    #[serde(deserialize_with = "pair")]
    tx_udp: [u16; 2],
    txonly_flows: Option<Flows>,
    flowgen_flows: NonZeroU32,
}

/// Reads exactly two values. Deserializing an array directly would ignore any further ones.
fn pair<'de, D: Deserializer<'de>, T: Deserialize<'de>>(list: D) -> Result<[T; 2], D::Error> {
    Vec::deserialize(list)?.try_into().map_err(|values: Vec<T>| {
        de::Error::invalid_length(values.len(), &"a source and a destination")
    })
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Vec<usize>")]
struct Segments(Vec<usize>);

impl TryFrom<Vec<usize>> for Segments {
    type Error = String;

    fn try_from(lengths: Vec<usize>) -> Result<Self, String> {
        let len = lengths.iter().copied().fold(0, usize::saturating_add);
        let shortest = FrameSettings::HEADERS + FrameSettings::FCS;
        if lengths.contains(&0) || !(shortest..=u16::MAX.into()).contains(&len) {
            return Err(format!(
                "these make no frame, expected lengths above 0 that add up to {shortest} to {}",
                u16::MAX
            ));
        }
        Ok(Self(lengths))
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "u8")]
struct Flows(u8);

impl TryFrom<u8> for Flows {
    type Error = String;

    fn try_from(count: u8) -> Result<Self, String> {
        if (1..=64).contains(&count) {
            Ok(Self(count))
        } else {
            Err(format!("there cannot be {count} flows, expected 1 to 64"))
        }
    }
}

impl Default for App {
    fn default() -> Self {
        Self {
            tx_first: false,
            txpkts: Segments(vec![64]),
            tx_ip: [Ipv4Addr::new(198, 18, 0, 1), Ipv4Addr::new(198, 18, 0, 2)],
            tx_udp: [9, 9],
            txonly_flows: None,
            flowgen_flows: NonZeroU32::new(1024).expect("it is not 0"),
        }
    }
}

impl App {
    pub fn of(frames: &FrameSettings, tx_first: bool) -> Self {
        Self {
            tx_first,
            txpkts: Segments(frames.segments.clone()),
            tx_ip: frames.addresses,
            tx_udp: frames.ports,
            txonly_flows: frames.txonly_flows.map(Flows),
            flowgen_flows: NonZeroU32::new(frames.flowgen_flows).unwrap_or(NonZeroU32::MIN),
        }
    }

    fn forwarder(&self, mode: Mode, assignment: &Assignment) -> Box<dyn Forward> {
        let frames = FrameSettings {
            segments: self.txpkts.0.clone(),
            addresses: self.tx_ip,
            ports: self.tx_udp,
            txonly_flows: self.txonly_flows.map(|flows| flows.0),
            flowgen_flows: self.flowgen_flows.get(),
        };
        let queue = assignment.stream.tx.or(assignment.stream.rx).expect("a stream has a queue");
        let stream = StreamSettings {
            frames,
            first_bursts: self.tx_first.into(),
            own: assignment.mac,
            peer: assignment.peer_mac.unwrap_or(StreamSettings::default_peer(queue.port)),
            lcore: assignment.worker as u32 + 1,
            bad_checksums: Arc::default(),
            csum: CsumSettings::default(),
            outer_vlan: None,
            vlan: None,
            verbose: Verbose {
                level: Verbosity::default(),
                rx: queue,
                tx: queue,
                pool: String::new(),
            },
        };
        let forwarder = mode.boxed(stream);
        if mode == Mode::TxOnly && assignment.stream.rx.is_some() {
            Box::new(DiscardInput(forwarder))
        } else {
            forwarder
        }
    }
}

/// Wraps txonly when the file gives it an input, and frees the packets that arrive.
struct DiscardInput(Box<dyn Forward>);

impl Forward for DiscardInput {
    fn forward(&mut self, burst: &mut Burst, context: &mut Context<'_>) {
        context.consume_all(burst);
        self.0.forward(burst, context);
    }

    fn generates(&self) -> bool {
        true
    }
}

pub fn loader() -> Loader {
    let mut loader = Loader::default();
    for &mode in Mode::value_variants() {
        let role = match mode {
            Mode::RxOnly => Role::Consumes,
            _ if mode.generates() => Role::Generates,
            _ => Role::Forwards,
        };
        loader.add_mode(&mode.to_string(), role, move |app: &App, assignment| {
            app.forwarder(mode, assignment)
        });
    }
    loader
}
