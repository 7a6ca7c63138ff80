//! Each folder of `src/` imports only those below it, and no driver imports another.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// From the bottom up. Modules in one entry may not import each other.
const LAYERS: &[&[&str]] = &[
    &["base"],
    &["settings"],
    &["driver"],
    &["drivers"],
    &["plan"],
    &["port"],
    &["runtime"],
    &["worker"],
    &["service"],
    &["app", "deploy"],
    &["ip"],
    &["testkit", "rdma", "fuzz"],
];

/// Programs know this type by a path under `driver`, so that module exports it.
const REEXPORT: (&str, &str) = ("driver", "drivers::Drivers");

type ModulePath = Vec<String>;

/// Every path in `tokens` that starts with `crate` or `super`, from the root. They are in `module`.
fn paths_in(tokens: TokenStream, module: &[String]) -> Vec<ModulePath> {
    let (tokens, mut paths) = (Vec::from_iter(tokens), Vec::new());
    for (index, token) in tokens.iter().enumerate() {
        let before = |steps| index.checked_sub(steps).map(|index| tokens[index].to_string());
        match token {
            TokenTree::Group(group) => {
                let inline = before(1).filter(|_| before(2).as_deref() == Some("mod"));
                let module: Vec<_> = module.iter().cloned().chain(inline).collect();
                paths.extend(paths_in(group.stream(), &module));
            }
            TokenTree::Ident(word) if word == "crate" => {
                paths.extend(extend(&[], &tokens[index + 1..]));
            }
            TokenTree::Ident(word) if word == "super" && before(2).as_deref() != Some(":") => {
                paths.extend(extend(module, &tokens[index..]));
            }
            _ => {}
        }
    }
    paths
}

/// The paths that `tokens` make of `start`. There are several if they have braces.
fn extend(start: &[String], tokens: &[TokenTree]) -> Vec<ModulePath> {
    let mut path = start.to_vec();
    for token in tokens {
        match token {
            TokenTree::Punct(colon) if colon.as_char() == ':' => {}
            TokenTree::Ident(word) if word == "super" => drop(path.pop()),
            TokenTree::Ident(word) if word != "as" => path.push(word.to_string()),
            TokenTree::Group(list) if list.delimiter() == Delimiter::Brace => {
                let items = Vec::from_iter(list.stream());
                let items = items.split(|token| token.to_string() == ",");
                return items.flat_map(|item| extend(&path, item)).collect();
            }
            _ => break,
        }
    }
    vec![path]
}

/// The module that each name at the crate's root comes from.
fn homes(root: &str) -> HashMap<String, String> {
    let tokens = Vec::from_iter(root.parse::<TokenStream>().unwrap());
    let uses = (0..tokens.len()).filter(|&index| tokens[index].to_string() == "use");
    let paths = uses.flat_map(|index| extend(&[], &tokens[index + 1..]));
    paths.filter_map(|path| Some((path.last()?.clone(), path.first()?.clone()))).collect()
}

fn layer_of(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

/// What `source`, the text of `module`, imports and may not.
fn faults(module: &str, source: &str, homes: &HashMap<String, String>) -> Vec<String> {
    let own: Vec<_> = module.split("::").map(String::from).collect();
    let layer = layer_of(&own[0]).unwrap_or_else(|| panic!("give `{}` a layer", own[0]));
    let driver_of = |path: &[String]| match path {
        [drivers, name, _, ..] if drivers == "drivers" && name != "common" => Some(name.clone()),
        _ => None,
    };
    let is_forbidden = |path: &ModulePath| {
        let Some(first) = path.first() else { return false };
        let home = homes.get(first).unwrap_or(first);
        let is_upward = *home != own[0] && layer_of(home).is_some_and(|other| other >= layer);
        let is_other_driver =
            own.len() > 1 && driver_of(path).is_some_and(|driver| own[..2] != ["drivers", &driver]);
        (is_upward || is_other_driver) && (module, &*path.join("::")) != REEXPORT
    };
    let paths = paths_in(source.parse().unwrap(), &own).into_iter().filter(is_forbidden);
    paths.map(|path| format!("{module} imports {}", path.join("::"))).collect()
}

fn sources(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

#[test]
fn imports_run_only_downward() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (homes, mut found) = (homes(include_str!("../src/lib.rs")), Vec::new());
    for file in sources(&src) {
        let name = file.strip_prefix(&src).unwrap().with_extension("");
        let module = name.to_str().unwrap().trim_end_matches("/mod").replace('/', "::");
        // A driver's fuzz target is a test, and may need the driver at the other end.
        if module != "lib" && !module.ends_with("::fuzz") {
            found.extend(faults(&module, &fs::read_to_string(&file).unwrap(), &homes));
        }
    }
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn an_upward_import_is_found_however_it_is_written() {
    let homes = homes(include_str!("../src/lib.rs"));
    for (module, source, count) in [
        ("port::state", "use crate::{Error, Plan, driver::{Device, Setup}}; use super::Port;", 0),
        ("port::state", "use crate::worker::LoopBody;", 1),
        ("port::state", "use crate::{Error, Runtime as R, service::{self, snapshot}};", 3),
        ("port::state", "fn f() { super::super::runtime::g(); } // crate::App", 1),
        ("port::state", "mod tests { use super::super::Port; }", 0),
        ("app", "type T = crate::deploy::Loader;", 1),
        ("drivers::tap::rx", "use super::tun::Tun; use crate::drivers::common::frame::Mtu;", 0),
        ("drivers::tap::rx", "use super::super::null::Null;", 1),
    ] {
        assert_eq!(faults(module, source, &homes).len(), count, "{source}");
    }
}
