//! Frames as tshark sees them.

use crate::capture;
use crate::frames::Frame;
use crate::host::run;

/// For each frame, its protocols and then `fields`. tshark must find no wrong length or checksum.
pub fn dissected(frames: &[Frame], fields: &[&str]) -> Vec<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    capture::write(&file, frames);
    let checks =
        ["ip", "udp", "tcp"].map(|name| format!("-o {name}.check_checksum:TRUE")).join(" ");
    let tshark = format!(
        "tshark -n -r {} {checks} -o sctp.checksum:CRC-32C -o tcp.analyze_sequence_numbers:FALSE",
        file.path().display()
    );
    let faults = run(&format!("{tshark} -Y _ws.malformed||_ws.expert.severity>=warning -V"));
    assert_eq!(faults, "");
    let fields: String = fields.iter().flat_map(|field| [" -e ", field]).collect();
    let lines = run(&format!("{tshark} -T fields -e frame.protocols{fields}"));
    lines.lines().map(|line| line.replace("ethertype:", "").replace('\t', " ")).collect()
}
