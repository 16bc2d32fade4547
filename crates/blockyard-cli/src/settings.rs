//! Settings from a TOML file.
//!
//! Each setting is defined once, as a flag that has a variable. The file's keys are those flags' names, and
//! its values are added to the command line where neither a flag nor a variable gives one.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use blockyard::{Error, ErrorKind, Result};
use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::error::ContextKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Command};
use toml::de::{DeTable, DeValue};

const MAX_FILE_LEN: u64 = 1 << 20;
const PREFIX: &str = "BLOCKYARD_";

/// The command line, with what its `--config` file adds.
pub fn complete(program: &Command, mut arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    let lenient = program.clone().ignore_errors(true).try_get_matches_from(&arguments);
    let Some((name, given)) = lenient.as_ref().ok().and_then(|it| it.subcommand()) else {
        return Ok(arguments);
    };
    let Ok(Some(path)) = given.try_get_one::<PathBuf>("config") else { return Ok(arguments) };
    let command = program.find_subcommand(name).expect("it has been matched");
    let (text, mut seen, mut added) = (read(path)?, BTreeSet::new(), Vec::new());
    let at = |offset: usize, problem: &str| {
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        ErrorKind::Invalid.because(format!("{path:?}, line {line}: {problem}"))
    };
    let table = DeTable::parse(&text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        at(offset, &explain(error.message(), &text, offset))
    })?;
    for (key, value) in table.get_ref() {
        let (offset, typed) = (key.span().start, key.get_ref());
        let key = typed.to_lowercase().replace('_', "-");
        if matches!(value.get_ref(), DeValue::Table(_)) {
            return Err(at(
                offset,
                &format!("settings have no sections, so leave out [{}]", typed.escape_debug()),
            ));
        } else if !all_settings(program).any(|it| it.get_long() == Some(&key)) {
            return Err(at(offset, &unknown(typed, &key, program)));
        } else if !seen.insert(key.clone()) {
            return Err(at(offset, &format!("{key} is set twice")));
        }
        // One file can serve a master, its workers and their clients.
        let Some(setting) = settings(command).find(|it| it.get_long() == Some(&key)) else {
            continue;
        };
        let flags = as_flags(setting, value.get_ref());
        let flags = flags.map_err(|why| at(offset, &format!("{key}: {why}")))?;
        let source = given.value_source(setting.get_id().as_str());
        if source.is_none_or(|source| source == ValueSource::DefaultValue) {
            added.extend(flags.into_iter().map(OsString::from));
        }
    }
    // Straight after the command's name, because a `--` may follow.
    arguments.splice(2..2, added);
    Ok(arguments)
}

/// The parser of every setting that is a path. No shell expands `~` in a file, a variable or `--flag=~/path`.
pub fn parse_path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| blockyard_sys::path::expand_home(&path))
}

fn settings(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|it| it.get_env().is_some() && it.get_id() != "config")
}

fn all_settings(program: &Command) -> impl Iterator<Item = &Arg> {
    program.get_subcommands().flat_map(settings)
}

fn read(path: &Path) -> Result<String> {
    let refuse = |why: &dyn std::fmt::Display| -> Error {
        ErrorKind::Invalid.because(format!("cannot read {path:?}: {why}"))
    };
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| {
            std::io::Read::read_to_end(&mut std::io::Read::take(file, MAX_FILE_LEN), &mut bytes)
        })
        .map_err(|error| refuse(&error))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        _ if bytes.len() as u64 == MAX_FILE_LEN => Err(refuse(&"settings may take up to 1 MiB")),
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(refuse(&"it is not Unicode text; save it as UTF-8")),
    }
}

/// TOML's own messages about a value without quotes speak of numbers and dates.
fn explain(message: &str, text: &str, offset: usize) -> String {
    let start = text[..text.floor_char_boundary(offset)].rfind('\n').map_or(0, |end| end + 1);
    let line = text[start..].lines().next().unwrap_or_default().trim();
    let is_bare = |value: &str| !value.is_empty() && !value.starts_with(['"', '\'', '[']);
    match line.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
        Some((key, value)) if is_bare(value) && !message.contains("duplicate") => {
            let value = value.split(" #").next().unwrap_or(value).trim_matches(['“', '”', ' ']);
            format!(
                "the value needs plain quotes; did you mean {} = {value:?}?",
                key.escape_debug()
            )
        }
        _ => format!("{message}, in {:?}", &line[..line.floor_char_boundary(200)]),
    }
}

fn unknown(typed: &str, key: &str, program: &Command) -> String {
    let names = all_settings(program).filter_map(Arg::get_long);
    let likeness = names.map(|name| (strsim::jaro_winkler(name, key), name));
    match likeness
        .filter(|(likeness, _)| *likeness > 0.75)
        .max_by(|one, other| one.0.total_cmp(&other.0))
    {
        Some((_, name)) => format!("there is no setting {typed:?}; did you mean {name:?}?"),
        None => format!("there is no setting {typed:?}; the keys are the flags of `serve --help`"),
    }
}

/// The flags that say the same as a value. The error is what is wrong with the value.
fn as_flags(setting: &Arg, value: &DeValue<'_>) -> Result<Vec<String>, String> {
    let flag = format!("--{}", setting.get_long().expect("settings are found by it"));
    let values = match (value, setting.get_action()) {
        (DeValue::Array(values), ArgAction::Append) => {
            Vec::from_iter(values.iter().map(|it| it.get_ref()))
        }
        _ => vec![value],
    };
    let mut flags = Vec::new();
    for value in values {
        let text = match value {
            DeValue::String(text) => text.to_string(),
            DeValue::Integer(number) => number.to_string(),
            DeValue::Float(number) => number.to_string(),
            DeValue::Boolean(yes) => yes.to_string(),
            _ => return Err("it takes one value".to_owned()),
        };
        let alone =
            Arg::new("value").ignore_case(true).value_parser(setting.get_value_parser().clone());
        let parsed = Command::new("").arg(alone).try_get_matches_from(["", "--", &text]);
        let parsed = parsed.map_err(|error| {
            match (std::error::Error::source(&error), error.get(ContextKind::ValidValue)) {
                (Some(cause), _) => cause
                    .downcast_ref()
                    .map_or(cause.to_string(), |it: &Error| it.message().to_owned()),
                (None, Some(valid)) if !valid.to_string().is_empty() => {
                    format!("{text:?} is not one of {valid}")
                }
                _ => format!("it cannot be {text:?}"),
            }
        })?;
        match setting.get_action() {
            ArgAction::SetTrue => flags.extend(parsed.get_flag("value").then(|| flag.clone())),
            _ => flags.push(format!("{flag}={text}")),
        }
    }
    Ok(flags)
}

/// A warning for each variable that is nearly a setting's. It is no error, because other programs, such as
/// Kubernetes, set variables with the same prefix.
pub fn mistyped_variables(program: &Command) -> Vec<String> {
    let arguments = program.get_subcommands().flat_map(Command::get_arguments);
    let known = BTreeSet::from_iter(arguments.filter_map(|it| it.get_env()?.to_str()));
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let warning = |name: String| {
        let slips = name.strip_prefix(PREFIX)?.len().div_ceil(4);
        let distances = known.iter().map(|it| (strsim::damerau_levenshtein(it, &name), it));
        let (_, meant) = distances.min().filter(|(distance, _)| (1..=slips).contains(distance))?;
        Some(format!("the variable {name:?} has no effect; did you mean {meant}?"))
    };
    names.filter_map(warning).collect()
}
