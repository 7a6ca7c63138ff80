//! From packets to hashes, and from hashes to queues.

use pollmode_mbuf::Mbuf;
use pollmode_mbuf::header::{Layout, protocol};

use crate::{Block, RssConfig, RssError, RssFields, Toeplitz};

/// Packets hashed in one go.
const BATCH: usize = 32;

/// RSS in software, with the results that a device would give.
#[derive(Clone, Debug)]
pub struct Spreader {
    toeplitz: Toeplitz,
    fields: RssFields,
    table: Box<[u16]>,
}

impl Spreader {
    /// Prepares `config` for a port with `queues` receive queues.
    pub fn new(config: &RssConfig, queues: u16) -> Result<Self, RssError> {
        Ok(Self {
            toeplitz: Toeplitz::new(&config.effective_key()),
            fields: config.fields,
            table: config.effective_table(queues)?.into(),
        })
    }

    /// Sets the hash of each packet that has one, and clears that of the others.
    pub fn set_hashes(&self, packets: &mut [Mbuf]) {
        for batch in packets.chunks_mut(BATCH) {
            // One column for each block of input. Zeros add nothing to a Toeplitz hash, so shorter
            // inputs need no special case, and a batch without IPv6 needs only the first column.
            let mut columns = [[Block::default(); BATCH]; Toeplitz::BLOCKS];
            let (mut hashed, mut columns_used) = ([false; BATCH], 1);
            for (row, packet) in batch.iter_mut().enumerate() {
                packet.gather_headers();
                let Some((addresses, ports)) = self.input(packet.data()) else { continue };
                hashed[row] = true;
                if let Ok(addresses) = <&[u8; 8]>::try_from(addresses) {
                    columns[0][row][..8].copy_from_slice(addresses);
                    columns[0][row][8..].copy_from_slice(&ports);
                } else {
                    columns[0][row].copy_from_slice(&addresses[..12]);
                    columns[1][row].copy_from_slice(&addresses[12..24]);
                    columns[2][row][..8].copy_from_slice(&addresses[24..]);
                    columns[2][row][8..].copy_from_slice(&ports);
                    columns_used = Toeplitz::BLOCKS;
                }
            }
            let mut hashes = [0; BATCH];
            for (position, column) in columns[..columns_used].iter().enumerate() {
                self.toeplitz.accumulate(position, &column[..batch.len()], &mut hashes);
            }
            for ((packet, hash), hashed) in batch.iter_mut().zip(hashes).zip(hashed) {
                if hashed {
                    packet.set_hash(hash);
                } else {
                    packet.remove_flags(pollmode_mbuf::Flags::HASH);
                }
            }
        }
    }

    /// The queue that a packet with this hash belongs to.
    #[inline]
    pub fn queue(&self, hash: Option<u32>) -> u16 {
        hash.map_or(0, |hash| self.table[hash as usize & (self.table.len() - 1)])
    }

    /// The addresses to hash, and the ports or zeros.
    #[inline]
    fn input<'a>(&self, frame: &'a [u8]) -> Option<(&'a [u8], [u8; 4])> {
        let network = Layout::parse(frame)?.network?;
        let addresses = frame.get(network.addresses())?;
        let wanted = match network.whole_transport().map(|transport| transport.protocol) {
            Some(protocol::UDP) => self.fields.contains(RssFields::UDP),
            Some(protocol::TCP) => self.fields.contains(RssFields::TCP),
            _ => false,
        };
        let ports =
            network.ports().filter(|_| wanted).and_then(|ports| frame.get(ports)?.try_into().ok());
        Some((addresses, ports.or(self.fields.contains(RssFields::IP).then_some([0; 4]))?))
    }
}
