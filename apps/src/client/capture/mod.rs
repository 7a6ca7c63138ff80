//! `pollmode capture`.

mod output;
mod rotation;

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};
use output::{Output, Single};
use pcap_file::DataLink;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::blocks::interface_statistics::{
    InterfaceStatisticsBlock, InterfaceStatisticsOption,
};
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use pcap_file::pcapng::{PcapNgBlock, PcapNgWriter};
use pollmode::capture::{Captured, Direction};
use pollmode::limits;
use pollmode::service::control::{CaptureRequest, RemoteCapture};
use pollmode::service::printable;
use pollmode::{Clock, Error, Recorder, Result};
use rotation::Rotation;

use super::InstanceOptions;
use crate::signals::{CHECK_INTERVAL, Interruption};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    target: InstanceOptions,

    /// The port, by its name in the file
    #[arg(long, value_name = "NAME")]
    port: String,

    /// The file to write, or `-` for standard output
    #[arg(short, long, value_name = "FILE")]
    write: PathBuf,

    /// Which packets; several may be given
    #[arg(long, value_delimiter = ',', default_value = "rx,tx,drop")]
    direction: Vec<Side>,

    /// Only those that a filter of tcpdump's or a flow pattern selects, such as "udp port 53"
    #[arg(long, value_name = "PATTERN")]
    filter: Option<String>,

    /// Keep at most this many bytes of each
    #[arg(short, long, value_name = "BYTES", default_value_t = limits::MAX_CAPTURED, value_parser = value_parser!(u32).range(1..=i64::from(limits::MAX_CAPTURED)))]
    snaplen: u32,

    /// End after this many
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,

    #[command(flatten)]
    rotation: Rotation,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Side {
    /// Those that the port delivers
    Rx,
    /// Those that it sends
    Tx,
    /// Those that it drops, each with the reason as its comment
    Drop,
}

pub fn run(options: &Options) -> Result<()> {
    let to_stdout = options.write.as_os_str() == "-";
    if to_stdout && io::stdout().is_terminal() {
        return Err(Error::config("pcapng is not for a terminal")
            .with_remedy("write a file, or pipe it as in `| tshark -r -`"));
    }
    let limits = options.rotation.limits()?;
    let mut request = CaptureRequest::new(&options.port);
    [request.received, request.sent, request.dropped] =
        [Side::Rx, Side::Tx, Side::Drop].map(|side| options.direction.contains(&side));
    (request.filter, request.snaplen) =
        (options.filter.clone().unwrap_or_default(), options.snaplen);
    // Make the request first, so that a rejected one does not overwrite the file.
    let mut capture = options.target.find()?.capture(&request)?;

    let interface = InterfaceDescriptionBlock {
        linktype: DataLink::ETHERNET,
        snaplen: options.snaplen,
        options: vec![
            InterfaceDescriptionOption::IfName(printable(&options.port).into()),
            InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
        ],
    };
    let mut encoder = PcapNgWriter::new(Vec::new()).map_err(Error::runtime)?;
    encoder.write_pcapng_block(interface).map_err(Error::runtime)?;
    let header = encoder.get_ref().clone();
    let mut output: Box<dyn Output> = match limits {
        Some(limits) => Box::new(Recorder::open(&options.write, limits, header)?),
        None => Box::new(Single::open(&options.write, &header)?),
    };
    let interruption = Interruption::catch()?;
    log::info!("capturing on `{}`", printable(&options.port));
    let outcome = copy(&mut capture, &mut encoder, &mut *output, options, &interruption);
    let (packets, outcome) = output.close(outcome);
    log::info!("{packets} packets captured, {} copies lost", capture.lost());
    outcome
}

fn copy(
    capture: &mut RemoteCapture,
    encoder: &mut PcapNgWriter<Vec<u8>>,
    output: &mut dyn Output,
    options: &Options,
    interruption: &Interruption,
) -> Result<()> {
    let (wanted, mut taken) = (options.count.unwrap_or(u64::MAX), 0);
    while taken < wanted {
        output.flush()?;
        if interruption.is_requested() {
            capture.finish();
        }
        let read = capture.read(CHECK_INTERVAL);
        let count = read.iter().flatten().map(Vec::len).sum::<usize>() as u64;
        let count = count.min(wanted - taken);
        taken += count;
        // One of several files cannot be given its own count, since the output decides where it ends.
        let delivered = (!options.rotation.is_on()).then_some(taken);
        output.set_trailer(encode(encoder, statistics(delivered, capture.lost()))?.to_vec());
        let Some(packets) = read? else { break };
        for packet in packets.into_iter().take(count as usize) {
            output.add(encode(encoder, block_of(packet))?)?;
        }
    }
    Ok(())
}

fn encode<'a, 'b>(
    encoder: &'a mut PcapNgWriter<Vec<u8>>,
    block: impl PcapNgBlock<'b>,
) -> Result<&'a [u8]> {
    encoder.get_mut().clear();
    encoder.write_pcapng_block(block).map_err(Error::runtime)?;
    Ok(encoder.get_ref())
}

fn statistics(delivered: Option<u64>, lost: u64) -> InterfaceStatisticsBlock<'static> {
    let delivered = delivered.map(InterfaceStatisticsOption::IsbUsrDeliv);
    let options =
        delivered.into_iter().chain([InterfaceStatisticsOption::IsbOsDrop(lost)]).collect();
    InterfaceStatisticsBlock { interface_id: 0, timestamp: Clock::system().now(), options }
}

fn block_of(packet: Captured) -> EnhancedPacketBlock<'static> {
    const INBOUND: u32 = 1;
    const OUTBOUND: u32 = 2;
    let direction = if packet.direction == Direction::Rx { INBOUND } else { OUTBOUND };
    let mut options = vec![EnhancedPacketOption::Flags(direction)];
    if let Some(reason) = packet.dropped {
        let comment = format!("dropped: {}, queue {}", reason.name(), packet.queue);
        options.push(EnhancedPacketOption::Common(CommonOption::Comment(comment.into())));
    }
    EnhancedPacketBlock {
        interface_id: 0,
        timestamp: packet.time,
        original_len: packet.len,
        data: packet.bytes.into(),
        options,
    }
}
