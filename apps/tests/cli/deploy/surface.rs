//! Checks TOML and JSON keys against their listings in `ci/surface/`.

use pollmode::service::snapshot::Snapshot;
use pollmode_testbed::surface::{check, keys};
use serde_json::json;

use super::NULLS;
use crate::process::Folder;

/// Every key that `schema` allows under `path`, and every word that one may be.
#[cfg(feature = "verbs")]
fn allowed(path: &str, schema: &serde_json::Value) -> Vec<String> {
    let list = |key: &str| schema[key].as_array().into_iter().flatten();
    let mut entries: Vec<_> = list("enum").map(|word| format!("{path} = {word}")).collect();
    for (key, inner) in schema["properties"].as_object().into_iter().flatten() {
        entries.push(format!("{path}.{key}"));
        entries.extend(allowed(&format!("{path}.{key}"), inner));
    }
    let driver = schema["if"]["properties"]["driver"]["const"].as_str().unwrap_or_default();
    for (key, step) in
        [("items", "[]"), ("additionalProperties", ".*"), ("then", &format!("({driver})"))]
    {
        if schema[key].is_object() {
            entries.extend(allowed(&format!("{path}{step}"), &schema[key]));
        }
    }
    entries.extend(
        ["anyOf", "allOf", "oneOf"]
            .into_iter()
            .flat_map(list)
            .flat_map(|inner| allowed(path, inner)),
    );
    entries
}

#[test]
#[cfg(feature = "verbs")]
fn every_toml_key_stays() {
    let schema = Folder::new().pollmode("check --schema").wait().printed(&[]).stdout;
    check("toml", "key", allowed("", &serde_json::from_str(&schema).unwrap()));
}

/// The schema leaves `[app]` open, so its keys are read from the error for an unknown key.
#[test]
fn every_setting_of_a_mode_stays() {
    let folder = Folder::new();
    folder.write("main.toml", format!("{NULLS}app.zzz = 1"));
    let error = folder.pollmode("check main.toml").wait().failed(2, &["choose from: "]).stderr;
    let choices = error.split("choose from: ").nth(1).unwrap().lines().next().unwrap();
    check("toml", "app", choices.split(", ").map(String::from));
}

#[test]
fn every_json_key_stays() {
    let folder = Folder::new();
    folder.run("--vdev net_null0 -- --duration 10ms --json testpmd.json").succeeded();
    check("json", "testpmd", keys(&folder.json("testpmd.json"), &["extra"]));

    let rings = "--tx net_ring0,nodeaction=r:0:CREATE --rx net_ring1,nodeaction=r:0:ATTACH";
    let options = "--sizes 64 --rate 1kpps --trial 20ms --repeat 1 --wait 5s --json bench.json --csv bench.csv";
    folder
        .pollmode(&format!("bench latency {rings} {options} --dst-port 1-2 --seed 1"))
        .wait()
        .printed(&[]);
    check("json", "bench", keys(&folder.json("bench.json"), &["host", "counters"]));
    let table = std::fs::read_to_string(folder.path("bench.csv")).unwrap();
    let columns = table.lines().next().unwrap().split(',').enumerate();
    check("json", "bench CSV", columns.map(|(nth, name)| format!("{nth:02} {name}")));

    let running = folder.deploy(NULLS);
    let mut stats = folder.stats();
    running.terminate();
    // Only a program has channels.
    stats["channels"] = json!([{}]);
    stats["ports"][0]["rules"] = json!([{}]);
    stats["ports"][0]["members"] = json!([{}]);
    let whole = serde_json::to_value(serde_json::from_value::<Snapshot>(stats).unwrap()).unwrap();
    check("json", "stats", keys(&whole, &["extra", "discards", "counters"]));
}
