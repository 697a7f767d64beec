//! Reading a file, or standard input, line by line. It may be gzipped, or start with a byte order mark.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// The rest of a longer line is skipped. No key, and no URL that a guard refuses, has a quarter of this.
pub const MAX_LINE_BYTES: u64 = 64 * 1024;

/// `-` is standard input.
pub fn open_input(path: &Path) -> io::Result<Box<dyn Read>> {
    Ok(if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) })
}

pub struct Lines {
    text: Box<dyn BufRead>,
    line: Vec<u8>,
}

impl Lines {
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut source = BufReader::new(open_input(path)?);
        let is_gzipped = source.fill_buf()?.starts_with(&GZIP_MAGIC);
        let bytes: Box<dyn Read> =
            if is_gzipped { Box::new(MultiGzDecoder::new(source)) } else { Box::new(source) };
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        Ok(Self { text: Box::new(BufReader::new(text)), line: Vec::new() })
    }

    /// Returns the next line with its terminator, truncated to [`MAX_LINE_BYTES`], or `None` at the end of input.
    pub fn next_line(&mut self) -> io::Result<Option<&[u8]>> {
        self.line.clear();
        let length = self.text.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut self.line)?;
        if !self.line.ends_with(b"\n") {
            self.text.skip_until(b'\n')?;
        }
        Ok((length > 0).then_some(&self.line))
    }
}
