//! What a test needs of the machine.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

pub use pollmode::testkit::conformance::ResourceUsage;
use pollmode::testkit::conformance::{ALONE, is_alone_or_rerun};

/// What a test needs, or why it should go no further.
pub type Requirement<T = ()> = Result<T, Unmet>;

/// Why a test goes no further.
#[derive(Debug)]
pub enum Unmet {
    /// The machine lacks this.
    Needs(String),
    /// It has been run in another process, and passed there.
    PassedElsewhere,
}

impl<T: Into<String>> From<T> for Unmet {
    fn from(missing: T) -> Self {
        Self::Needs(missing.into())
    }
}

/// Says that the test is skipped, or fails it where skipping is not allowed.
pub fn skip(unmet: &Unmet) {
    let Unmet::Needs(missing) = unmet else { return };
    assert!(
        env::var_os("POLLMODE_NO_SKIP").is_none_or(|value| value != "1"),
        "this test needs {missing}"
    );
    print_uncaptured(&format!("skipped {}: it needs {missing}\n", test_name()));
}

/// Writes directly to standard error, which the test harness does not capture.
fn print_uncaptured(text: &str) {
    std::io::stderr().write_all(text.as_bytes()).unwrap();
}

fn test_name() -> String {
    thread::current().name().unwrap().to_owned()
}

/// Root, in the first user namespace or in one that stands in for it.
pub fn root() -> Requirement {
    rustix::process::geteuid().is_root().then_some(()).ok_or_else(|| "root".into())
}

/// A program on the `PATH`.
pub fn program(name: &str) -> Requirement<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .map(|folder| folder.join(name))
        .find(|file| file.is_file())
        .ok_or_else(|| format!("`{name}`").into())
}

/// One of the library's examples, which a whole `cargo test` builds beside the tests.
pub fn example(name: &str) -> PathBuf {
    let path = env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples").join(name);
    assert!(path.exists(), "first run `cargo build --all-features --examples`");
    path
}

/// Hadriel Kaplan's pcapng test files, which are not ours to ship.
pub fn public_captures() -> Requirement<PathBuf> {
    let beside_checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/captures");
    let folder = env::var_os("POLLMODE_CAPTURES").map_or(beside_checkout, PathBuf::from);
    folder
        .join("expected.tsv")
        .exists()
        .then_some(folder)
        .ok_or_else(|| "the pcapng test files (POLLMODE_CAPTURES)".into())
}

/// Enough free hugepages for a few small pools.
pub fn hugepages() -> Requirement {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap();
    let free = meminfo
        .lines()
        .find_map(|line| line.strip_prefix("HugePages_Free:")?.trim().parse::<u32>().ok());
    free.filter(|&free| free >= 16).map(drop).ok_or_else(|| "16 free hugepages".into())
}

/// Runs a command line, split at spaces, and returns its output. It must succeed.
#[track_caller]
pub fn run(command_line: &str) -> String {
    let mut words = command_line.split_whitespace();
    let output = Command::new(words.next().unwrap()).args(words).output().unwrap();
    assert!(output.status.success(), "`{command_line}` failed: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Runs the test alone in a process of its own.
pub fn alone() -> Requirement {
    is_alone_or_rerun().then_some(()).ok_or(Unmet::PassedElsewhere)
}

/// Runs the test under valgrind's memory checker with these options. Any error that it finds fails the test.
pub fn under_valgrind(options: &str) -> Requirement {
    if env::var_os(ALONE).is_some() {
        return Ok(());
    }
    let mut valgrind = Command::new(program("valgrind")?);
    valgrind.args(["-q", "--error-exitcode=99", "--fair-sched=yes"]).args(options.split(' '));
    run_again_under(valgrind);
    Err(Unmet::PassedElsewhere)
}

/// The status of `ci/guest/run` when the guest ends before its command.
const GUEST_ENDED: i32 = 125;
/// QEMU 10.0 can fail this assertion of its own when one CPU maps or unmaps a device's registers while another runs.
const QEMU_RACE: &str = "iotlb_to_section: Assertion";
/// What `ci/guest/run` says when nothing at all runs in the guest. A test that hangs does not cause this.
const GUEST_STOPPED: &str = "the guest has stopped";

/// Has `launcher` run this test in a process of its own, where it must pass. Returns its standard error.
pub(crate) fn run_again_under(mut launcher: Command) -> String {
    launcher.arg(env::current_exe().unwrap()).args(["--exact", &test_name()]).env(ALONE, "1");
    let mut output = launcher.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    if output.status.code() == Some(GUEST_ENDED)
        && [QEMU_RACE, GUEST_STOPPED].iter().any(|sign| stderr.contains(sign))
    {
        print_uncaptured(&format!(
            "{}: its guest failed, so it runs once more:\n{stderr}",
            test_name()
        ));
        output = launcher.output().unwrap();
    }
    let (stdout, stderr) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    expect_pass(output.status.success(), &stdout, &stderr);
    stderr.into_owned()
}

/// A shell command that runs this test in a process of its own.
pub(crate) fn script_to_run_again() -> String {
    let quoted = |path: PathBuf| format!("'{}'", path.display().to_string().replace('\'', r"'\''"));
    let [folder, program] =
        [env::current_dir(), env::current_exe()].map(|path| quoted(path.unwrap()));
    format!("cd {folder} && {ALONE}=1 exec {program} --exact {}", test_name())
}

/// Checks that such a process ran one test, and that it passed.
pub(crate) fn expect_pass(has_succeeded: bool, stdout: &str, stderr: &str) {
    assert!(has_succeeded && stdout.contains("1 passed"), "{stdout}{stderr}");
    print_uncaptured(stderr);
}
