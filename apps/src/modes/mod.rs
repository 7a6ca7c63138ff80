//! testpmd's forwarding modes, written with the library's public API.

mod csum;
mod generate;
mod icmpecho;
mod packet_type;
mod swap;
mod verbose;

use std::sync::Arc;

use clap::ValueEnum;
pub use csum::{BadChecksums, CsumSettings};
pub use generate::FrameSettings;
use generate::{FlowGen, TxOnly};
use pollmode::header::{Ethernet, Header, MacAddr, ether_type};
use pollmode::{Burst, Context, Forward, PortId, Result, Runtime, Stream, Workers};
pub use verbose::{Verbose, Verbosity};

/// What to do with each packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "lower")]
pub enum Mode {
    /// Forward without touching
    Io,
    /// Address to the peer, from the port
    Mac,
    /// Swap the Ethernet addresses
    MacSwap,
    /// Swap the Ethernet addresses, the IP addresses and the ports
    #[value(name = "5tswap")]
    TupleSwap,
    /// Count and free
    RxOnly,
    /// Send one UDP frame over and over
    TxOnly,
    /// Send many UDP flows, and free what arrives
    FlowGen,
    /// Recompute the IP, TCP, UDP and SCTP checksums, and address as `mac` does
    Csum,
    /// Answer ARP and ping
    IcmpEcho,
}

impl Mode {
    pub fn generates(self) -> bool {
        matches!(self, Self::TxOnly | Self::FlowGen)
    }

    /// As in DPDK, only the modes that address a frame tag it.
    pub fn inserts_vlan(self) -> bool {
        self == Self::Mac || self.generates()
    }
}

impl std::fmt::Display for Mode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.to_possible_value().expect("no mode is hidden").get_name())
    }
}

/// What a mode needs to know about the stream that it serves.
pub struct StreamSettings {
    pub frames: FrameSettings,
    /// The bursts of txonly frames to send first.
    pub first_bursts: u32,
    /// The address of the transmitting port, and that of its peer.
    pub own: MacAddr,
    pub peer: MacAddr,
    pub lcore: u32,
    pub bad_checksums: Arc<BadChecksums>,
    pub csum: CsumSettings,
    /// The VLAN that the transmitting port puts frames in.
    pub vlan: Option<u16>,
    /// The type and the id of a tag to put in front of that one.
    pub outer_vlan: Option<(u16, u16)>,
    pub verbose: Verbose,
}

impl StreamSettings {
    /// The peer of a port that was given none, as in DPDK.
    pub fn default_peer(port: PortId) -> MacAddr {
        MacAddr([2, 0, 0, 0, 0, port as u8])
    }

    /// Addresses `frame` to the peer, from the port.
    #[inline]
    fn readdress(&self, frame: &mut [u8]) {
        if let Some(ethernet) = Ethernet::at_mut(frame, 0) {
            (ethernet.destination, ethernet.source) = (self.peer, self.own);
        }
    }
}

/// Receives a mode's constructor with its concrete type, so that the mode can be inlined.
trait ModeVisitor {
    type Output;

    fn visit<F: Forward>(self, mode: impl Fn(StreamSettings) -> F) -> Self::Output;
}

impl Mode {
    fn apply<U: ModeVisitor>(self, to: U) -> U::Output {
        match self {
            Self::Io => to.visit(|_| |_: &mut Burst, _: &mut Context| ()),
            Self::Mac => to.visit(|stream| {
                move |burst: &mut Burst, _: &mut Context| {
                    burst.edit_headers(|frame| stream.readdress(frame));
                }
            }),
            Self::MacSwap => to.visit(|_| {
                |burst: &mut Burst, _: &mut Context| burst.edit_headers(Ethernet::swap_addresses)
            }),
            Self::TupleSwap => to.visit(|_| {
                |burst: &mut Burst, _: &mut Context| burst.edit_headers(swap::five_tuple)
            }),
            Self::RxOnly => {
                to.visit(|_| |burst: &mut Burst, context: &mut Context| context.consume_all(burst))
            }
            Self::TxOnly => to.visit(|stream| TxOnly::new(&stream)),
            Self::FlowGen => to.visit(|stream| FlowGen::new(&stream.frames)),
            Self::Csum => to.visit(csum::Csum),
            Self::IcmpEcho => to.visit(|stream| icmpecho::IcmpEcho(stream.own)),
        }
    }

    /// The mode as a trait object, for a worker whose streams have different modes.
    pub fn boxed(self, stream: StreamSettings) -> Box<dyn Forward> {
        self.apply(stream)
    }

    /// Starts the workers. Each mode gets a poll loop of its own.
    pub fn launch(self, runtime: &Runtime, settings: SettingsOf<'_>) -> Result<Workers> {
        self.apply(Launch(runtime, settings))
    }
}

impl ModeVisitor for StreamSettings {
    type Output = Box<dyn Forward>;

    fn visit<F: Forward>(self, mode: impl Fn(StreamSettings) -> F) -> Self::Output {
        Box::new(ModeWrapper::new(self, mode))
    }
}

type SettingsOf<'a> = &'a dyn Fn(&Stream) -> StreamSettings;

struct Launch<'a>(&'a Runtime, SettingsOf<'a>);

impl ModeVisitor for Launch<'_> {
    type Output = Result<Workers>;

    fn visit<F: Forward>(self, mode: impl Fn(StreamSettings) -> F) -> Result<Workers> {
        let Self(runtime, settings) = self;
        runtime.launch(|stream| ModeWrapper::new(settings(stream), &mode))
    }
}

/// Adds what every mode supports: the first bursts of `--tx-first`, VLAN insertion, and verbose output.
struct ModeWrapper<F> {
    mode: F,
    first_frames: TxOnly,
    bursts_left: u32,
    vlan: Option<u16>,
    outer_vlan: Option<(u16, u16)>,
    verbose: Verbose,
}

impl<F: Forward> ModeWrapper<F> {
    fn new(stream: StreamSettings, mode: impl Fn(StreamSettings) -> F) -> Self {
        Self {
            first_frames: TxOnly::new(&stream),
            bursts_left: stream.first_bursts,
            vlan: stream.vlan,
            outer_vlan: stream.outer_vlan,
            verbose: stream.verbose.clone(),
            mode: mode(stream),
        }
    }

    #[cold]
    fn finish(&self, burst: &mut Burst) {
        match (self.vlan, self.outer_vlan) {
            (Some(id), None) => burst.iter_mut().for_each(|packet| packet.set_vlan_to_insert(id)),
            // A packet can ask its port for one tag only. If a push fails here, so does the port's, which is counted.
            (Some(id), Some((kind, outer))) => {
                for packet in burst.iter_mut() {
                    if packet
                        .push_vlan(ether_type::VLAN, id)
                        .and_then(|()| packet.push_vlan(kind, outer))
                        .is_err()
                    {
                        packet.set_vlan_to_insert(outer);
                    }
                }
            }
            (None, _) => {}
        }
        self.verbose.sent(burst);
    }
}

impl<F: Forward> Forward for ModeWrapper<F> {
    #[inline]
    fn forward(&mut self, burst: &mut Burst, context: &mut Context<'_>) {
        let is_verbose = self.verbose.is_on();
        if is_verbose {
            self.verbose.received(burst);
        }
        self.mode.forward(burst, context);
        if is_verbose || self.vlan.is_some() {
            self.finish(burst);
        }
    }

    #[inline]
    fn generates(&self) -> bool {
        self.mode.generates()
    }

    fn prime(&mut self, burst: &mut Burst, context: &mut Context<'_>) {
        if let Some(fewer) = self.bursts_left.checked_sub(1) {
            self.bursts_left = fewer;
            self.first_frames.forward(burst, context);
            self.finish(burst);
        }
    }
}
