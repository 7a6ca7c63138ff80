//! This back end and our front end, with the fuzz proxy between them.

use pollmode_fuzz::Input;
use rustix::net::SocketType;

use super::Options;
use super::session::Session;
use crate::driver::Backing;
use crate::driver::interrupt::Interrupts;
use crate::drivers::common::frame::Mtu;
use crate::drivers::common::offload::SegmentTotals;
use crate::drivers::common::peer::fuzz_proxy::{Direction, FuzzProxy};
use crate::drivers::common::peer::{Disconnect, PortParams};
use crate::drivers::common::unix::{Access, Address, Stream};
use crate::drivers::common::vhost_user::Channel;
use crate::drivers::common::virtio::{Features, QueueSizes};
use crate::drivers::virtio_user::handshake::{Handshake, Rings};

fn framing(stream: &Stream, files: &mut Vec<std::os::fd::OwnedFd>) -> Option<Vec<u8>> {
    let mut header = [0; 12];
    stream.receive(&mut header, files).ok().filter(|&len| len > 0)?;
    let mut payload = vec![0; u32::from_ne_bytes(*header.last_chunk()?) as usize];
    if !payload.is_empty() {
        stream.receive(&mut payload, files).ok()?;
    }
    Some([&header, &payload[..]].concat())
}

fn handshake_through(
    (proxy, sockets): (&mut FuzzProxy, [Stream; 2]),
    (params, sizes, features): (&PortParams, QueueSizes, Features),
    input: &mut Input<'_>,
) -> Result<(Rings, Session), Disconnect> {
    let options = Options {
        access: Access::default(),
        address: Address::Abstract(String::new()),
        is_server: true,
        pairs: 1,
        features: Features::all(),
        require_sealed: false,
    };
    let [mut front, mut back] = sockets.map(Channel::new);
    let (mut handshake, mut session) =
        (Handshake::begin(&mut front, sizes, features)?, Session::default());
    let (mut rings, mut interrupts) = (Rings::default(), Interrupts::default());
    while proxy.relay(input) {
        while let Some(mut message) = back.receive()? {
            if let Some(answer) = session.handle(message.request()?, &options, &mut interrupts)? {
                back.answer(&message, answer);
            }
        }
        back.flush()?;
        while let Some(message) = front.receive()? {
            handshake.handle(&message, &mut front, params, &mut rings)?;
        }
    }
    Ok((rings, session))
}

#[test]
fn fuzz_virtio() {
    let pools = [(); 2].map(|()| crate::fuzz::pool(256, 256, Backing::Shared));
    pollmode_fuzz::choices(1500, |input| {
        let (mut proxy, sockets) = FuzzProxy::new(SocketType::STREAM, framing, input);
        let optional = (Features::RINGS | Features::PROTOCOL_FEATURES | Features::CSUM).iter();
        let features =
            optional.filter(|_| input.flag()).collect::<Features>() | Features::VERSION_1;
        let mtu = Mtu(input.pick(&[None, Some(1500)]));
        let sizes = QueueSizes { pairs: 1, size: input.pick(&[2, 8, 16]) };
        let params = PortParams { pool: pools[0].clone(), mtu, receives: true };
        let linked = handshake_through((&mut proxy, sockets), (&params, sizes, features), input)
            .and_then(|(mut front, session)| {
                let (mut readers, mut writers) =
                    session.rings(&pools[1], mtu, &mut SegmentTotals::default())?;
                Ok([
                    Direction::new(front.writers.pop(), readers.pop()),
                    Direction::new(writers.pop(), front.readers.pop()),
                ])
            });
        match linked {
            Ok(directions) => proxy.run(directions, &pools, mtu, input),
            Err(cause) => assert!(proxy.has_corrupted(), "{cause}"),
        }
        assert_eq!(pools.each_ref().map(crate::Pool::available), [256; 2]);
    });
}
