//! libpcap's compiler, loaded when it is first needed, so that no build or host must have it.
#![expect(unsafe_code, reason = "calls libpcap")]

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libloading::Library;

use super::bpf::{self, Encoded, Instruction};
use super::graph;

/// Debian's name, and then everyone else's.
const NAMES: [&str; 2] = ["libpcap.so.0.8", "libpcap.so.1"];
const ETHERNET: c_int = 1;
const SNAPLEN: c_int = 262_144;
/// The compiler's time and stack grow faster than its text.
const LONGEST_TEXT: usize = 16 << 10;

/// `struct bpf_program`.
#[repr(C)]
struct Program {
    len: c_uint,
    instructions: *const Encoded,
}

struct Libpcap {
    open_dead: unsafe extern "C" fn(c_int, c_int) -> *mut c_void,
    compile: unsafe extern "C" fn(*mut c_void, &mut Program, *const c_char, c_int, u32) -> c_int,
    error: unsafe extern "C" fn(*mut c_void) -> *const c_char,
    free: unsafe extern "C" fn(&mut Program),
    close: unsafe extern "C" fn(*mut c_void),
    _library: Library,
}

impl Libpcap {
    fn load(name: &str) -> Option<Self> {
        // SAFETY: libpcap's initialisers do no harm, and each field has the type that `pcap.h` declares.
        unsafe {
            let library = Library::new(name).ok()?;
            Some(Self {
                open_dead: *library.get(c"pcap_open_dead").ok()?,
                compile: *library.get(c"pcap_compile").ok()?,
                error: *library.get(c"pcap_geterr").ok()?,
                free: *library.get(c"pcap_freecode").ok()?,
                close: *library.get(c"pcap_close").ok()?,
                _library: library,
            })
        }
    }

    /// As `tcpdump -r` calls it: optimised, and with a netmask of 0.
    fn compile(&self, text: &CStr) -> Result<Vec<Encoded>, String> {
        // SAFETY: the handle and the program are read only after the calls that make them have succeeded, and before
        // they are freed. The compiler has been reentrant since libpcap 1.8.
        unsafe {
            let handle = (self.open_dead)(ETHERNET, SNAPLEN);
            if handle.is_null() {
                return Err("there is no memory".to_owned());
            }
            let mut program = Program { len: 0, instructions: std::ptr::null() };
            let outcome = if (self.compile)(handle, &mut program, text.as_ptr(), 1, 0) == 0 {
                let copy =
                    std::slice::from_raw_parts(program.instructions, program.len as usize).to_vec();
                (self.free)(&mut program);
                Ok(copy)
            } else {
                Err(CStr::from_ptr((self.error)(handle)).to_string_lossy().into_owned())
            };
            (self.close)(handle);
            outcome
        }
    }
}

/// The program of a filter on Ethernet frames, or the cause and the remedy.
pub(super) fn compile(text: &str) -> Result<Vec<Instruction>, String> {
    static LOADED: OnceLock<Libpcap> = OnceLock::new();
    if text.len() > LONGEST_TEXT {
        return Err(format!(
            "a filter can have {LONGEST_TEXT} bytes; use flow rules for long lists"
        ));
    }
    if let Some(odd) = text.chars().find(|it| !it.is_ascii_graphic() && !" \t\r\n".contains(*it)) {
        return Err(format!(
            "the filter has the character U+{:04X}; type it again in ASCII",
            u32::from(odd)
        ));
    }
    // A failure is not kept, so that a reload finds a libpcap that was installed meanwhile.
    let libpcap = LOADED.get().or_else(|| {
        let found = NAMES.into_iter().find_map(Libpcap::load)?;
        Some(LOADED.get_or_init(|| found))
    });
    let libpcap = libpcap.ok_or(
        "tcpdump's filters need libpcap, which cannot be loaded; install it (libpcap0.8 on Debian), or write a flow pattern",
    )?;
    let text = CString::new(text).map_err(|error| error.to_string())?;
    let encoded = libpcap
        .compile(&text)
        .map_err(|why| format!("libpcap refuses the filter: {why}; see `man pcap-filter`"))?;
    let program = bpf::decode(&encoded).ok_or("the filter asks for what only the kernel knows, such as `inbound`; look at the frame's bytes alone")?;
    // Linux refuses such a program too. What tcpdump makes of it depends on its stack.
    if graph::reads_unset_memory(&program) {
        return Err("the filter looks inside a tunnel for packets that have none, as after `geneve or`; put that part first".to_owned());
    }
    Ok(program)
}
