//! Running our commands, or DPDK's testpmd, in a folder of its own.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use pollmode_testbed::frames::Frame;
use pollmode_testbed::{capture, eventually, softnic, softvf};
use rustix::process::{Pid, Signal, kill_process};

pub const POLLMODE: &str = env!("CARGO_BIN_EXE_pollmode");
pub const TESTPMD: &str = env!("CARGO_BIN_EXE_pollmode-testpmd");
/// One port that forwards `in.pcap` to `out.pcap`.
pub const FILE_TO_FILE: &str = "--vdev net_pcap0,rx_pcap=in.pcap,tx_pcap=out.pcap";
const PROMPT: &str = "testpmd> ";

pub struct Folder(tempfile::TempDir, AtomicU32);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap(), AtomicU32::new(0))
    }

    /// A folder in which `in.pcap` holds `frames`.
    pub fn with_input(frames: &[Frame]) -> Self {
        let folder = Self::new();
        capture::write(folder.path("in.pcap"), frames);
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Where the program that was started last has its output.
    pub fn last_stdout(&self) -> PathBuf {
        self.path(&format!("stdout{}", self.1.load(Ordering::Relaxed) - 1))
    }

    pub fn frames(&self, name: &str) -> Vec<Frame> {
        capture::read(self.path(name))
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn json(&self, name: &str) -> serde_json::Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    /// Starts `program`, with `arguments` split at spaces, and a pipe on standard input.
    pub fn spawn_program(&self, program: impl AsRef<Path>, arguments: &str) -> Running {
        self.spawn_command(Command::new(program.as_ref()).args(arguments.split_whitespace()))
    }

    /// Copies with `cp`. If this process wrote the file, a forked child could hold it open, and running it would
    /// fail with ETXTBSY.
    pub fn copy_program(&self, program: &str, name: &str) {
        self.spawn_command(Command::new("cp").args([program, name])).wait().printed(&[]);
    }

    /// Instances that are started here find only each other.
    pub fn spawn_command(&self, command: &mut Command) -> Running {
        assert!(
            !would_probe(command),
            "give {command:?} a device or --no-pci, or it opens this machine's cards"
        );
        let number = self.1.fetch_add(1, Ordering::Relaxed);
        let [stdout, stderr] =
            ["stdout", "stderr"].map(|name| self.path(&format!("{name}{number}")));
        command
            .env("POLLMODE_RUNTIME_DIR", self.path("run"))
            .current_dir(self.0.path())
            .stdin(Stdio::piped());
        command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
        Running { child: command.spawn().unwrap(), stdout, stderr }
    }

    pub fn spawn(&self, arguments: &str) -> Running {
        self.spawn_program(TESTPMD, arguments)
    }

    /// Starts a command of `pollmode`.
    pub fn pollmode(&self, arguments: &str) -> Running {
        self.spawn_program(POLLMODE, arguments)
    }

    /// Runs our testpmd to its end, with nothing on standard input.
    pub fn run(&self, arguments: &str) -> Ended {
        self.spawn(arguments).close_stdin().wait()
    }

    /// Starts our testpmd, and waits for its prompt.
    pub fn prompt(&self, arguments: &str) -> Running {
        self.spawn(arguments).until_it_prints(PROMPT)
    }

    /// Runs our testpmd with `input` on standard input. It must succeed.
    #[track_caller]
    pub fn run_with_input(&self, arguments: &str, input: impl AsRef<[u8]>) -> Ended {
        let mut running = self.spawn(arguments);
        running.type_in(input);
        running.close_stdin().wait().succeeded()
    }

    /// Runs our testpmd until its input files are forwarded. It must succeed.
    #[track_caller]
    pub fn forward(&self, devices: &str, flags: &str) -> Ended {
        self.run(&format!("{devices} -- --exit-on-eof {flags}")).succeeded()
    }
}

pub struct Running {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Running {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        fs::read_to_string(&self.stdout).unwrap()
    }

    /// A figure of its `/proc` status, such as `VmRSS:`.
    pub fn memory_kib(&self, label: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        status.split_once(label).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    #[track_caller]
    pub fn until_it_prints(mut self, text: &str) -> Self {
        eventually(text, || {
            let has_ended = self.has_ended();
            let printed = self.stdout().contains(text);
            assert!(printed || !has_ended, "it ended early: {}", self.stderr());
            printed
        });
        self
    }

    #[track_caller]
    pub fn until_it_logs(self, text: &str) -> Self {
        eventually(text, || self.stderr().contains(text));
        self
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn type_in(&mut self, input: impl AsRef<[u8]>) {
        std::io::Write::write_all(self.child.stdin.as_mut().unwrap(), input.as_ref()).unwrap();
    }

    pub fn type_enter(&mut self) {
        self.type_in("\n");
    }

    /// Gives the prompt a line, and returns what is printed between its echo and the next prompt.
    #[track_caller]
    pub fn ask(&mut self, line: &str) -> String {
        let start = self.stdout().len();
        self.type_in(format!("{line}\n"));
        eventually(line, || self.stdout()[start..].contains(PROMPT));
        self.stdout()[start..].split_once('\n').unwrap().1.split(PROMPT).next().unwrap().to_owned()
    }

    pub fn close_stdin(mut self) -> Self {
        self.child.stdin = None;
        self
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn wait(mut self) -> Ended {
        eventually("the program ends", || self.has_ended());
        let status = self.child.wait().unwrap();
        let status = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap();
        Ended { status, stdout: self.stdout(), stderr: self.stderr() }
    }

    #[track_caller]
    pub fn interrupt(self) -> Ended {
        self.signal(Signal::INT);
        self.wait().succeeded()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // It has usually ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub struct Ended {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert!(
            self.status == 0 && self.stdout.contains("Bye..."),
            "{}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    /// Checks that the exit status is 0, and that the output has all these parts.
    #[track_caller]
    pub fn printed(self, parts: &[&str]) -> Self {
        assert!(
            self.status == 0 && parts.iter().all(|part| self.stdout.contains(part)),
            "{parts:?}: {}{}",
            self.stdout,
            self.stderr
        );
        self
    }

    /// Checks the exit status, and that standard error has all these parts.
    #[track_caller]
    pub fn failed(self, status: i32, parts: &[&str]) -> Self {
        assert!(
            self.status == status && parts.iter().all(|part| self.stderr.contains(part)),
            "{parts:?}: {self:#?}"
        );
        self
    }

    /// Every number that follows `label`.
    pub fn all(&self, label: &str) -> Vec<u64> {
        self.stdout
            .split(label)
            .skip(1)
            .map(|rest| rest.split_whitespace().next().unwrap().parse().unwrap())
            .collect()
    }

    /// The last number that follows `label`, which is what LISA reads.
    #[track_caller]
    pub fn last(&self, label: &str) -> u64 {
        *self.all(label).last().unwrap_or_else(|| panic!("no {label} in {self:#?}"))
    }
}

/// Whether `command` has a testpmd look for cards on the real PCI bus.
fn would_probe(command: &Command) -> bool {
    let words: Vec<_> = command
        .get_args()
        .chain([command.get_program()])
        .map(|word| word.to_string_lossy())
        .collect();
    let names_device = |word: &str| {
        ["--vd", "-a", "--allow", "-w", "--no-pci", "-h", "--help", "--version"]
            .iter()
            .any(|flag| word.starts_with(flag))
    };
    let is_testpmd = words.iter().any(|word| word == TESTPMD || word == "testpmd");
    is_testpmd
        && command.get_program() != "cp"
        && std::env::var_os("POLLMODE_GUEST").is_none()
        && !words.iter().take_while(|word| *word != "--").any(|word| names_device(word))
        && command.get_program() != softvf::RUN
        && command.get_program() != softnic::RUN
}
