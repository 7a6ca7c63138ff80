//! Files that are wrong, and files as people save them.

use std::fs::{self, File};

use crate::process::{Folder, POLLMODE};

const GOOD: &str = "\
[ports.wan]
driver = 'af_packet'
iface = 'eth1'
queues = 2

[ports.lan]
driver = 'null'

[[forward]]
from = 'wan'
to = 'lan'
";

fn changed(from: &str, to: &str) -> String {
    assert!(GOOD.contains(from));
    GOOD.replacen(from, to, 1)
}

fn in_wan(keys: &str) -> String {
    changed("queues = 2\n", &format!("queues = 2\n{keys}\n"))
}

#[test]
fn each_error_shows_the_file_the_line_the_text_and_a_remedy() {
    let (after, cpu) = (|text: &str| format!("{GOOD}{text}\n"), pollmode::allowed_cpus()[0]);
    let place =
        |queues: &str| after(&format!("[[workers.place]]\ncpus = {cpu}\nqueues = {queues}"));
    let folder = Folder::new();
    for (text, line, expected) in [
        (changed("iface", "ifcae"), 3, "did you mean `iface`?"),
        (changed("driver", "drivr"), 2, "did you mean `driver`?"),
        (changed("af_packet", "af-paket"), 2, "did you mean `af_packet`?"),
        (changed("to = 'lan'", "to = ['lna']"), 11, "did you mean `lan`?"),
        (changed("[[forward]]", "[[forwards]]"), 9, "did you mean `forward`?"),
        (changed("[[forward]]", "[forward]"), 9, "double brackets"),
        (changed("iface = 'eth1'\n", ""), 1, "`iface` is missing"),
        (changed("to = 'lan'\n", ""), 9, "`to` is missing"),
        (changed("'eth1'", "eth1"), 3, "straight quotes"),
        (changed("'eth1'", "'${NO_SUCH_VARIABLE}'"), 3, "`NO_SUCH_VARIABLE` is not set"),
        (changed("queues = 2", "queues = -1"), 4, "from 1 to 512"),
        (changed("queues = 2", "queues = '2'"), 4, "cannot be a string"),
        (changed("queues", "qpairs"), 4, "write `queues`"),
        (in_wan("queues = 3"), 5, "each key and each table once"),
        (in_wan("qdisc_bypass = 1"), 5, "true or false"),
        (in_wan("macs = ['02:00:00:00:00']"), 5, "a MAC address such as"),
        (in_wan("rss = { fields = ['ip', 'upd'] }"), 5, "`udp`"),
        (in_wan("rss.table = [0, 2]"), 5, "names queue 2"),
        (in_wan("rss.key = 'abc'"), 5, "80 hexadecimal digits"),
        (
            in_wan("rules = [\n'ingress pattern eth / ipv5 / end actions drop / end']"),
            6,
            "did you mean `ipv",
        ),
        (
            in_wan("rules = ['ingress pattern eth / end actions queue index 2 / end']"),
            5,
            "the port has 2",
        ),
        (changed("'null'", "'null'\nrules = []"), 8, "port `lan` is never polled"),
        (changed("'null'", "'pcap'\ntx_pcap = 'bad.toml'"), 8, "overwrite this file"),
        (changed("'null'", "'null'\nsocket = '/run/secrets/x'"), 8, "unknown key `socket`"),
        (in_wan("vlans = []"), 5, "at least one VLAN"),
        (
            in_wan("rules = [\"\"\"\ningress pattern eth\n/ ipv5 / end actions drop / end\"\"\"]"),
            7,
            "`ipv5`",
        ),
        (
            changed("'af_packet'\niface = 'eth1'", "'pcap'\ntx_pcap = 'x'"),
            3,
            "would only be emptied",
        ),
        (changed("ports.lan", "ports.lan.100"), 6, "needs quotes"),
        (after("require = []"), 12, "top of the file"),
        (after("mode = 'macswop'"), 12, "did you mean `macswap`?"),
        (after("[[forward]]\nfrom = 'wan'\nto = 'wan'"), 13, "an earlier forward takes all"),
        (after("[ports.spare]\ndriver = 'ring'"), 12, "port `spare` is never polled"),
        (place("['wan', 'wan:1']"), 14, "queue `wan:1` is polled twice"),
        (place("['wan:0']"), 4, "queue `wan:1` is never polled"),
        (place("['wan:2']"), 14, "has 2 queues"),
        (after("[workers]\ncpus = '4000'"), 13, "CPU 4000 is not allowed"),
        (after("[workers]\ncpus = '3-1'"), 13, "ranges"),
        (after("[memory]\nbuffers = 100"), 13, " in caches + 96 in bursts + "),
        (after("[memory]\nsize = '64KiB'"), 13, "is too small"),
        (after("[memory]\nsize = 'lots'"), 13, "512MiB"),
        (after("[metrics]\nlisten = '9184'"), 13, "127.0.0.1:9184"),
        (after("[app]\ntxpkt = [64]"), 13, "did you mean `txpkts`?"),
        (after("[app]\ntxpkts = [5]"), 13, "add up to"),
        (format!("version = 2\nnew_key = 1\n{GOOD}"), 1, "upgrade pollmode"),
        (format!("require = ['hugepage']\n{GOOD}"), 1, "did you mean `hugepages`?"),
        (
            format!("require = ['device_rss']\n{}", in_wan("rss.symmetric = true")),
            1,
            "spread in software",
        ),
        (format!("exit_on_eof = true\n{GOOD}"), 1, "no port reads a file"),
    ] {
        folder.write("bad.toml", &text);
        let parts =
            [&format!("bad.toml:{line}:"), text.lines().nth(line - 1).unwrap(), expected, "help: "];
        folder.pollmode("check bad.toml").wait().failed(2, &parts);
    }
    folder.pollmode("run bad.toml").wait().failed(2, &["bad.toml:1:"]);
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    let folder = Folder::new();
    for command in ["check --schema", "testpmd --vdev net_null0 -- --dump-config"] {
        folder.write("script", format!("exec {POLLMODE} {command} >/dev/full"));
        folder.spawn_program("sh", "script").wait().failed(1, &["No space left"]);
    }
}

#[test]
fn a_file_that_is_not_a_configuration_is_refused() {
    let folder = Folder::new();
    File::create(folder.path("huge.toml")).unwrap().set_len(1 << 40).unwrap();
    folder.write("empty.toml", "");
    folder.write("latin.toml", b"# ok\n# caf\xe9\n");
    folder.write(
        "wide.toml",
        format!("\u{feff}{GOOD}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
    );
    folder.write("deep.toml", format!("a = {}", "[".repeat(100_000)));
    for (file, expected) in [
        ("huge.toml", "over 16 MiB"),
        ("/dev/zero", "over 16 MiB"),
        ("absent.toml", "cannot read `absent.toml`"),
        (".", "cannot read"),
        ("empty.toml", "`ports` is missing"),
        ("latin.toml", "latin.toml:2:"),
        ("wide.toml", "save it as UTF-8"),
        ("deep.toml", "deep.toml:1:"),
    ] {
        folder.pollmode(&format!("check {file}")).wait().failed(2, &[expected]);
    }
}

#[test]
fn files_as_people_save_them_give_one_plan() {
    let (folder, cpu) = (Folder::new(), pollmode::allowed_cpus()[0]);
    let plan = |text: &str| {
        folder.write("a.toml", text);
        folder
            .spawn_program("env", &format!("WAN=eth1 {POLLMODE} check a.toml"))
            .wait()
            .printed(&[])
            .stdout
    };
    let plain = format!(
        "{}[workers]\ncpus = '{cpu}'\n[memory]\nsize = 536870912\n",
        in_wan("macs = ['02:ab:00:00:00:01']")
    );
    let expected = plan(&plain);
    for part in [
        "iface=eth1",
        &format!("worker 0 on CPU {cpu}"),
        "wan:1 -> lan:0 (io)",
        "239674 buffers",
        "02:AB:00:00:00:01",
    ] {
        assert!(expected.contains(part), "{expected}");
    }
    let (ports, rest) = plain.split_at(plain.find("[[forward]]").unwrap());
    for variant in [
        format!("\u{feff}{}", plain.replace('\n', "\r\n")),
        format!(
            "version = 1\n{rest}{}",
            ports.replace(
                "driver = 'af_packet'\niface = 'eth1'",
                "iface = 'eth1'\n\tdriver = \"af_packet\" # last"
            )
        ),
        plain.replace("02:ab:00:00:00:01", "02-AB-00-00-00-01"),
        plain.replace(&format!("'{cpu}'"), &format!("[{cpu}]")),
        plain.replace(&format!("'{cpu}'"), &format!("' {cpu} - {cpu}, {cpu}'")),
        plain.replace("536870912", "'512MiB'"),
        plain.replace("536870912", "'0.5 gib'"),
        plain.replace("'eth1'", "'${WAN}'").replace("'wan'", "['${UNSET_HERE:-wan}']"),
    ] {
        assert_eq!(plan(&variant), expected, "{variant}");
    }
}

#[test]
fn no_output_has_a_secret() {
    let folder = Folder::new();
    let link = |keys: &str| {
        changed(
            "driver = 'null'",
            &format!("driver = 'rdma_link'\ndev = 'none0'\nconnect = '127.0.0.1:9'\n{keys}"),
        )
    };
    fs::create_dir(folder.path("etc")).unwrap();
    folder.write("etc/key", "hunter2\r\n");
    for (text, status) in [
        (link("secret = 'hunter2'"), 0),
        (link("secret_file = 'key'"), 0),
        (link("secret = '${KEY}'"), 0),
        (link("secret = hunter2"), 2),
        (link("secret 'hunter2'"), 2),
        (link("secret = \"hunter2"), 2),
        (link("secret = \"hunter2\\q\""), 2),
        (link("secret = \"\"\"\nhunter2\\q\n\"\"\""), 2),
        (link("secret = '''\nhunter2"), 2),
        (link("secret = 'hunter2${'"), 2),
        (link("secret = ['hunter2']"), 2),
        (link("secert = 'hunter2'"), 2),
        (link("secret =\n'hunter2'"), 2),
        (link("psk = 'hunter2'"), 2),
        (changed("'null'", "'net_rdma_link0,secret=hunter2'"), 2),
        (link("Password = 'hunter2'"), 2),
        (link("secret = 'hunter2'\nsecret = 'hunter2'"), 2),
        (link("secret = 'hunter2'\nsecret_file = 'key'"), 2),
        (
            "ports.a = { secret = 'hunter2', driver = 'rdma_link', dve = 'x' }\nforward = []"
                .to_owned(),
            2,
        ),
    ] {
        folder.write("etc/a.toml", &text);
        let ended =
            folder.spawn_program("env", &format!("KEY=hunter2 {POLLMODE} check etc/a.toml")).wait();
        assert!(
            ended.status == status && !format!("{ended:?}").contains("hunter"),
            "{text}: {ended:#?}"
        );
    }
}

#[test]
fn an_rdma_link_without_a_secret_is_refused_with_the_line_that_keeps_it_working() {
    let folder = Folder::new();
    for role in ["listen", "connect"] {
        let link = format!("driver = 'rdma_link'\ndev = 'none0'\n{role} = '127.0.0.1:7471'");
        folder.write("old.toml", changed("driver = 'null'", &link));
        let error =
            folder.pollmode("check old.toml").wait().failed(2, &["[ports.lan]", "no secret"]);
        let line = error.stderr.split_once("the line `").unwrap().1.split('`').next().unwrap();
        folder.write("new.toml", changed("driver = 'null'", &format!("{link}\n{line}")));
        folder.pollmode("check new.toml").wait().printed(&["rdma_link"]);
    }
}
