//! The prompt on a real pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};

use pollmode_testbed::eventually;
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::process::TESTPMD;

struct Terminal {
    master: File,
    slave: File,
    child: Child,
    unread: String,
}

impl Terminal {
    fn open() -> Self {
        Self::of_kind("vt100")
    }

    fn of_kind(kind: &str) -> Self {
        let master =
            openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
        tcsetwinsize(&master, Winsize { ws_row: 50, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 })
            .unwrap();
        rustix::io::ioctl_fionbio(&master, true).unwrap();
        let (path, flags) =
            (ptsname(&master, []).unwrap(), OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC);
        let slave = File::from(rustix::fs::open(path, flags, Mode::empty()).unwrap());
        let mut command = Command::new(TESTPMD);
        command
            .args("--no-huge --vdev net_null0,no-rx=1 --vdev net_null1,no-rx=1 -- -i".split(' '));
        command.env("TERM", kind).env_remove("NO_COLOR");
        let end = || slave.try_clone().unwrap();
        let child = command.stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
        let mut terminal = Self { master: master.into(), slave, child, unread: String::new() };
        terminal.until("testpmd> ");
        terminal
    }

    /// All that has been printed, up to and with `text`.
    #[track_caller]
    fn until(&mut self, text: &str) -> String {
        eventually(text, || {
            let mut bytes = Vec::new();
            let _ = self.master.read_to_end(&mut bytes);
            self.unread += &String::from_utf8_lossy(&bytes);
            self.unread.contains(text)
        });
        self.unread.drain(..self.unread.find(text).unwrap() + text.len()).collect()
    }

    /// Types `keys`, and returns all up to the prompt that follows `reply`.
    #[track_caller]
    fn ask(&mut self, keys: impl AsRef<[u8]>, reply: &str) -> String {
        self.master.write_all(keys.as_ref()).unwrap();
        self.until(reply) + &self.until("testpmd> ")
    }

    /// Sends a command as DTS does: with an empty line after it, and up to a line that ends with the prompt.
    fn send_as_dts(&mut self, command: &str) -> String {
        self.master.write_all(format!("{command}\n\n").as_bytes()).unwrap();
        std::iter::repeat_with(|| self.until("\n"))
            .take_while(|line| !line.trim_end().ends_with("testpmd>"))
            .collect()
    }

    fn ends_cleanly(mut self) {
        self.until("Bye...");
        assert!(self.child.wait().unwrap().success());
        assert!(
            tcgetattr(&self.slave)
                .unwrap()
                .local_modes
                .contains(LocalModes::ECHO | LocalModes::ICANON)
        );
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // It has usually ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn lines_can_be_edited_recalled_and_completed() {
    let mut terminal = Terminal::open();
    terminal.ask("et fwd max\x7fc\x01s\r", "Set mac packet forwarding mode");
    terminal.ask("\x1b[Aswap\r", "Set macswap packet forwarding mode");
    terminal.ask("sh\tpo\tsu\tal\t\r", "Number of available ports: 2");
    terminal.ask(
        "flow cr\t0 in\tpat\tipv4 sr\tis 1.2.3.4 / en\tac\tdr\t/ en\t\r",
        "Flow rule #0 created",
    );
    terminal.master.write_all(b"set fwd \t\t").unwrap();
    let listed = terminal.until("5tswap") + &terminal.until("> set fwd ");
    assert!(listed.contains("icmpecho") && !listed.contains("verbose"), "{listed}");
    terminal.master.write_all(b"\x15set verbose \t\t").unwrap();
    terminal.until("<0 to 255>");
    terminal.ask("1\r", "Change verbose level from 0 to 1");
    terminal.ask(b"\xff", "not UTF-8");
    terminal.master.write_all(b"\x04").unwrap();
    terminal.ends_cleanly();
}

#[test]
fn dts_finds_each_reply_and_no_colour_in_it() {
    let mut terminal = Terminal::open();
    assert!(terminal.send_as_dts("start").contains("io packet forwarding - ports=2"));
    assert!(terminal.send_as_dts("start").contains("\r\nPacket forwarding already started\r\n"));
    for (command, first, last) in [
        ("show port info all", "*** Infos for port 0", "proactive"),
        ("show port stats all", "NIC statistics", "####\r\n"),
        ("stop", "Forward statistics", "Done."),
    ] {
        let reply = terminal.send_as_dts(command);
        assert!(
            !reply[reply.find(first).unwrap()..reply.rfind(last).unwrap()].contains('\x1b'),
            "{reply}"
        );
    }
    let error = terminal.send_as_dts("set fwd sideways");
    assert!(
        error.contains("\r\nBad arguments\r\n") && error.contains("\x1b[33m^^^^^^^^ expected"),
        "{error}"
    );
    terminal.master.write_all(b"quit\n").unwrap();
    terminal.ends_cleanly();
}

#[test]
fn dts_finds_nothing_but_the_echo_before_a_reply_and_nothing_after_it() {
    let mut terminal = Terminal::open();
    let wide = format!("port config 0 rss-hash-key ipv4 {}", "6d".repeat(40));
    for _ in 0..50 {
        let stopped = terminal.send_as_dts("port stop all");
        assert!(stopped.trim_end().ends_with("Done"), "{stopped:?}");
        for command in ["mac_addr set 0 02:00:00:00:00:05", &wide] {
            let silent = terminal.send_as_dts(command);
            assert_eq!(silent.lines().count(), 1, "{silent:?}");
        }
    }
}

#[test]
fn a_dumb_terminal_gets_no_escape_sequence() {
    let mut terminal = Terminal::of_kind("dumb");
    let replies = terminal.send_as_dts("set fwd sideways") + &terminal.send_as_dts("port stop all");
    assert!(replies.trim_end().ends_with("Done") && !replies.contains('\x1b'), "{replies:?}");
}

#[test]
fn a_line_that_is_wider_than_the_terminal_gets_one_prompt_after_its_reply() {
    let mut terminal = Terminal::open();
    let rule = "ingress pattern eth / ipv4 / udp dst is 53 / end actions count / drop / end";
    terminal.master.write_all(format!("flow create 0 {rule}\n").as_bytes()).unwrap();
    let reply = terminal.until("testpmd>");
    assert!(reply.contains("Flow rule #0 created"), "{reply:?}");
}

#[test]
fn a_signal_in_the_middle_of_a_line_ends_the_run_and_restores_the_terminal() {
    for signal in [Some(Signal::TERM), Some(Signal::INT), None] {
        let mut terminal = Terminal::open();
        terminal.ask("start\r", "nb forwarding cores");
        terminal.master.write_all(b"show po").unwrap();
        terminal.until("po");
        match signal {
            Some(signal) => kill_process(Pid::from_child(&terminal.child), signal).unwrap(),
            None => terminal.master.write_all(b"\x03").unwrap(),
        }
        terminal.until("Accumulated forward statistics");
        terminal.ends_cleanly();
    }
}

#[test]
fn a_huge_line_is_rejected_and_the_prompt_goes_on() {
    let mut terminal = Terminal::open();
    let line = [&b"set fwd mac"[..], &b" ".repeat(1 << 20), b"oops\r"].concat();
    let mut rest = &line[..];
    eventually("it is all taken", || {
        while let Ok(taken @ 1..) = terminal.master.write(rest) {
            rest = &rest[taken..];
        }
        terminal.until("");
        rest.is_empty()
    });
    assert!(terminal.ask("", "4096 on a terminal").len() < 1 << 20);
    terminal.ask("show config fwd\r", "io packet forwarding");
}
