//! `pollmode capture`.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};
use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::blocks::interface_statistics::{
    InterfaceStatisticsBlock, InterfaceStatisticsOption,
};
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use pollmode::capture::{Captured, Direction};
use pollmode::limits;
use pollmode::service::control::{CaptureRequest, RemoteCapture};
use pollmode::service::printable;
use pollmode::{Clock, Error, OutputFile, Result};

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
    let mut request = CaptureRequest::new(&options.port);
    [request.received, request.sent, request.dropped] =
        [Side::Rx, Side::Tx, Side::Drop].map(|side| options.direction.contains(&side));
    (request.filter, request.snaplen) =
        (options.filter.clone().unwrap_or_default(), options.snaplen);
    // Make the request first, so that a rejected one does not overwrite the file.
    let mut capture = options.target.find()?.capture(&request)?;

    let unwritable = |error| {
        Error::runtime(format!("cannot write `{}`: {error}", options.write.display()))
            .with_remedy("give -w another path")
    };
    let mut file = (!to_stdout).then(|| OutputFile::open(&options.write, 0o600)).transpose()?;
    file.iter_mut().try_for_each(OutputFile::begin).map_err(unwritable)?;
    let out: Box<dyn Write> = match &file {
        Some(file) => Box::new(file.file()),
        None => Box::new(io::stdout().lock()),
    };
    let (interruption, mut written) = (Interruption::catch()?, Written::default());
    let out = BufWriter::with_capacity(1 << 18, out);
    let outcome = match copy(&mut capture, out, options, &interruption, &mut written) {
        // The reader closed the pipe, which is a normal end.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        Err(error) => {
            // The first error is the one to report.
            let _ = file.as_mut().map(|file| written.keep_whole_blocks(file));
            Err(unwritable(error))
        }
        Ok(outcome) => outcome,
    };
    log::info!("{} packets captured, {} copies lost", written.packets, capture.lost());
    outcome
}

#[derive(Default)]
struct Written {
    packets: u64,
    len: u64,
    /// `(packets, len)` at the last flush, and after each block since.
    block_ends: Vec<(u64, u64)>,
}

impl Written {
    fn add_block(&mut self, len: usize, packets: u64) {
        (self.packets, self.len) = (self.packets + packets, self.len + len as u64);
        self.block_ends.push((self.packets, self.len));
    }

    fn flush(&mut self, out: &mut impl Write) -> io::Result<()> {
        out.flush().map(|()| self.block_ends = vec![(self.packets, self.len)])
    }

    /// Cuts off the half block that a full disk leaves.
    fn keep_whole_blocks(&mut self, output: &mut OutputFile) -> io::Result<()> {
        let file = output.file().metadata()?;
        let whole = self.block_ends.iter().rfind(|&&(_, end)| !file.is_file() || end <= file.len());
        (self.packets, self.len) = whole.copied().unwrap_or_default();
        output.cut_to(self.len)
    }
}

/// Copies packets into `out`. The outer error is a write error. The inner one is the instance's, and leaves a valid
/// file.
fn copy(
    capture: &mut RemoteCapture,
    out: BufWriter<impl Write>,
    options: &Options,
    interruption: &Interruption,
    written: &mut Written,
) -> io::Result<Result<()>> {
    let mut file = PcapNgWriter::new(out).map_err(io_error)?;
    written.add_block(file.get_mut().buffer().len(), 0);
    let interface = InterfaceDescriptionBlock {
        linktype: DataLink::ETHERNET,
        snaplen: options.snaplen,
        options: vec![
            InterfaceDescriptionOption::IfName(printable(&options.port).into()),
            InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
        ],
    };
    written.add_block(file.write_pcapng_block(interface).map_err(io_error)?, 0);
    log::info!("capturing on `{}`", printable(&options.port));
    let (wanted, mut outcome) = (options.count.unwrap_or(u64::MAX), Ok(()));
    while written.packets < wanted {
        written.flush(file.get_mut())?;
        if interruption.is_requested() {
            capture.finish();
        }
        let Ok(Some(packets)) = capture.read(CHECK_INTERVAL).map_err(|error| outcome = Err(error))
        else {
            break;
        };
        for packet in packets.into_iter().take((wanted - written.packets) as usize) {
            written.add_block(file.write_pcapng_block(block_of(packet)).map_err(io_error)?, 1);
        }
    }
    let counts = vec![
        InterfaceStatisticsOption::IsbUsrDeliv(written.packets),
        InterfaceStatisticsOption::IsbOsDrop(capture.lost()),
    ];
    let timestamp = Clock::system().now();
    let statistics = InterfaceStatisticsBlock { interface_id: 0, timestamp, options: counts };
    file.write_pcapng_block(statistics).map_err(io_error)?;
    file.get_mut().flush().map(|()| outcome)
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

/// The OS error among the causes of `error`, if there is one.
fn io_error(error: impl std::error::Error + Send + Sync + 'static) -> io::Error {
    let causes = std::iter::successors(error.source(), |cause| cause.source());
    let code = causes
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .find_map(io::Error::raw_os_error);
    code.map_or_else(|| io::Error::other(error), io::Error::from_raw_os_error)
}
