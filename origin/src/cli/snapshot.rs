//! `nullgate snapshot`: reading a file that `publish --out` wrote. It needs no server and no configuration.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use nullgate_shared::filter::FilterKind;
use nullgate_shared::key::Key;
use nullgate_shared::snapshot::{Decoder, Snapshot};

use super::lines::{Lines, MAX_LINE_BYTES, open_input};
use crate::lookup::KeyEncoding;

const MAX_CANDIDATE_KEYS: usize = 16;
const MAX_PARTS: usize = 64;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check a snapshot, and print its format, filter and position
    Inspect {
        /// The snapshot; `-` is standard input
        file: PathBuf,
    },
    /// Print `absent` or `maybe` for each key on standard input, which has one on each line
    ///
    /// Exits with 1 if any key is absent.
    Contains {
        /// The snapshot
        file: PathBuf,
    },
}

/// Returns `false` if `contains` found an absent key.
pub fn run(command: &Command) -> Result<bool> {
    match command {
        Command::Inspect { file } => inspect_snapshot(file).map(|()| true),
        Command::Contains { file } => check_keys(file),
    }
}

/// Returns the snapshot at `path` and its size in bytes. A file of another format is rejected at its first bytes.
fn read_snapshot(path: &Path) -> Result<(Snapshot, u64)> {
    let decode = || {
        let (mut source, mut decoder) =
            (BufReader::with_capacity(1 << 20, open_input(path)?), Decoder::default());
        while let chunk @ [_, ..] = source.fill_buf()? {
            let length = chunk.len();
            decoder.extend(length, |buffer| buffer.copy_from_slice(chunk))?;
            source.consume(length);
        }
        let bytes = decoder.get_received_bytes();
        anyhow::Ok((decoder.finish()?, bytes))
    };
    decode().with_context(|| format!("can't read the snapshot {}", path.display()))
}

fn inspect_snapshot(path: &Path) -> Result<()> {
    let (snapshot, bytes) = read_snapshot(path)?;
    let Snapshot { position, filter, folding } = &snapshot;
    let keys = match (filter.get_key_count(), filter.get_kind()) {
        (Some(keys), FilterKind::Exact) => keys.to_string(),
        (Some(keys), _) => format!("about {keys}"),
        (None, _) => "not counted".to_owned(),
    };
    for (label, text) in [
        ("format", format!("version {}, checksum correct", snapshot.get_format_version())),
        ("filter", filter.get_kind().name().to_owned()),
        ("keys", keys),
        ("folding", if folding.is_identity() { "none" } else { "by the key's collation" }.to_owned()),
        ("position", position.to_string()),
        (
            "size",
            format!(
                "{}, and {} in memory",
                ByteSize(bytes).display().si(),
                ByteSize(snapshot.get_footprint()).display().si()
            ),
        ),
    ] {
        writeln!(io::stdout(), "{label:<9} {text}")?;
    }
    Ok(())
}

/// Prints the membership of each key on standard input, and returns whether every key may have a row.
fn check_keys(path: &Path) -> Result<bool> {
    ensure!(path != "-", "standard input has the keys, so the snapshot must be a file");
    let (snapshot, _) = read_snapshot(path)?;
    let (mut lines, mut output) = (Lines::open(Path::new("-"))?, BufWriter::new(io::stdout().lock()));
    let mut has_all = true;
    while let Some(line) = lines.next_line()? {
        ensure!(
            (line.len() as u64) < MAX_LINE_BYTES,
            "a line has {MAX_LINE_BYTES} bytes or more; end each key with a line feed"
        );
        let spellings = line.split(|byte| b"\r\n".contains(byte));
        for spelling in spellings.filter(|spelling| !spelling.trim_ascii().is_empty()) {
            let may_have_row = list_candidate_keys(&snapshot, spelling)
                .is_none_or(|keys| keys.iter().any(|key| snapshot.may_contain(key)));
            has_all &= may_have_row;
            let membership: &[u8] = if may_have_row { b"maybe" } else { b"absent" };
            output.write_all(&[membership, b"\t", spelling, b"\n"].concat())?;
        }
    }
    output.flush()?;
    Ok(has_all)
}

/// The keys that `spelling` may be under any key type, since a snapshot doesn't record the type. `None` if there
/// are too many.
fn list_candidate_keys(snapshot: &Snapshot, spelling: &[u8]) -> Option<Vec<Key>> {
    let bytes = Key::binary(spelling);
    let text = str::from_utf8(spelling).unwrap_or(bytes.as_str());
    let part_count = text.split('/').count();
    if part_count > MAX_PARTS {
        return None;
    }
    // An exact filter holds only integers and rules out no other key. A folding implies a text column.
    let may_be_one_binary_column =
        snapshot.filter.get_kind() != FilterKind::Exact && snapshot.folding.is_identity();
    let mut encodings = vec![KeyEncoding::Integer];
    encodings.extend([false, true].map(|is_swapped| KeyEncoding::Uuid { is_swapped }));
    encodings.extend((part_count > 1).then_some(KeyEncoding::Base64));
    let list_part_candidates = |part: Key| {
        let decoded = encodings.iter().flat_map(|encoding| encoding.decode(part.as_bytes()));
        let candidates = BTreeSet::from_iter(decoded.map(|bytes| Key::binary(&bytes)).chain([part.clone()]));
        Vec::from_iter(candidates)
    };
    let literal = Key::text(text, false);
    let columns = literal.split_parts(part_count).map(list_part_candidates).collect();
    let mut keys = Key::join_combinations(columns, MAX_CANDIDATE_KEYS)?;
    if may_be_one_binary_column {
        // Base64 has slashes of its own, so the whole line is decoded too.
        encodings.push(KeyEncoding::Base64);
        let decoded = encodings.iter().flat_map(|encoding| encoding.decode(spelling));
        keys.extend(decoded.map(|bytes| Key::binary(&bytes)));
    }
    // Without a folding, the keys are in lower case if their collation ignores case.
    keys.extend(snapshot.folding.is_identity().then(|| Key::text(text, true)));
    keys.extend([literal, bytes]);
    keys.sort();
    keys.dedup();
    Some(keys)
}
