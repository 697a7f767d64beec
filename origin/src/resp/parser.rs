//! The parser of requests. A request is an array of bulk strings, so nothing nests.

use std::ops::Range;

/// A marker, up to ten digits and a line ending.
const MAX_HEADER_BYTES: usize = 13;
/// The capacity that a parser keeps after a command with many arguments.
const RETAINED_RANGE_COUNT: usize = 1_024;

/// The limits of one request, and of one transaction.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub max_bytes: usize,
    pub max_arguments: usize,
}

impl Limits {
    pub const AUTHENTICATED: Self = Self { max_bytes: 16 << 20, max_arguments: 1_000_000 };
    /// Enough for `HELLO 3 AUTH user password SETNAME name`.
    pub const UNAUTHENTICATED: Self = Self { max_bytes: 16 << 10, max_arguments: 10 };
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    #[error("expected '{}', got '{}'; a command is an array of bulk strings", .expected.escape_ascii(), .actual.escape_ascii())]
    UnexpectedMarker { expected: u8, actual: u8 },
    #[error("a length must be 1 to 10 decimal digits, followed by CRLF")]
    InvalidLength,
    #[error("a bulk string does not end with CRLF")]
    UnterminatedString,
    #[error("a command must have 1 to {limit} arguments, but this one has {count}")]
    ArgumentCount { count: usize, limit: usize },
    #[error("the command exceeds {limit} bytes")]
    TooLarge { limit: usize },
}

/// One command, borrowed from the input.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// The whole encoded command.
    pub bytes: &'a [u8],
    ranges: &'a [Range<usize>],
}

impl<'a> Request<'a> {
    /// The command's name is at index 0.
    pub fn get_argument(&self, index: usize) -> Option<&'a [u8]> {
        self.ranges.get(index).map(|range| &self.bytes[range.clone()])
    }

    /// Including the command's name.
    pub fn get_argument_count(&self) -> usize {
        self.ranges.len()
    }

    pub fn iter_arguments_from(self, index: usize) -> impl ExactSizeIterator<Item = &'a [u8]> {
        self.ranges[index..].iter().map(move |range| &self.bytes[range.clone()])
    }
}

/// It resumes where the input ended, so that a command that arrives in many pieces is parsed once.
#[derive(Default)]
pub struct Parser {
    /// The length of the current command's parsed part. 0 between commands.
    offset: usize,
    argument_count: usize,
    ranges: Vec<Range<usize>>,
}

impl Parser {
    /// Parses the command at the start of `input`. `None` if it is incomplete; the next call must then pass the
    /// same bytes and more.
    pub fn parse<'a>(
        &'a mut self,
        input: &'a [u8],
        limits: Limits,
    ) -> Result<Option<Request<'a>>, ProtocolError> {
        if self.offset == 0 {
            self.ranges.clear();
            self.ranges.shrink_to(RETAINED_RANGE_COUNT);
            let Some((count, end)) = parse_header(input, 0, b'*')? else { return Ok(None) };
            if !(1..=limits.max_arguments).contains(&count) {
                return Err(ProtocolError::ArgumentCount { count, limit: limits.max_arguments });
            }
            self.offset = end;
            self.argument_count = count;
        }
        while self.ranges.len() < self.argument_count {
            let Some((length, start)) = parse_header(input, self.offset, b'$')? else { return Ok(None) };
            let end = start + length;
            if end + 2 > limits.max_bytes {
                return Err(ProtocolError::TooLarge { limit: limits.max_bytes });
            }
            match input.get(end..end + 2) {
                None => return Ok(None),
                Some(b"\r\n") => self.ranges.push(start..end),
                Some(_) => return Err(ProtocolError::UnterminatedString),
            }
            self.offset = end + 2;
        }
        let bytes = &input[..self.offset];
        self.offset = 0;
        Ok(Some(Request { bytes, ranges: &self.ranges }))
    }
}

/// Parses `marker`, a length and CRLF at `offset`. Returns the length and the offset after it, or `None` if the
/// input ends first.
#[inline]
fn parse_header(input: &[u8], offset: usize, marker: u8) -> Result<Option<(usize, usize)>, ProtocolError> {
    let Some((&actual, rest)) = input[offset..].split_first() else { return Ok(None) };
    if actual != marker {
        return Err(ProtocolError::UnexpectedMarker { expected: marker, actual });
    }
    let (mut length, mut digit_count) = (0, 0);
    for digit in rest.iter().take(MAX_HEADER_BYTES - 3).take_while(|byte| byte.is_ascii_digit()) {
        length = length * 10 + usize::from(digit - b'0');
        digit_count += 1;
    }
    match &rest[digit_count..] {
        [] | [b'\r'] => Ok(None),
        [b'\r', b'\n', ..] if digit_count > 0 => Ok(Some((length, offset + digit_count + 3))),
        _ => Err(ProtocolError::InvalidLength),
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    type Command = Vec<Vec<u8>>;

    const LIMITS: Limits = Limits { max_bytes: 400, max_arguments: 8 };

    /// Feeds `input` in pieces of `piece_length`, and returns the commands and the error that ends them.
    fn parse_in_pieces(input: &[u8], piece_length: usize) -> (Vec<Command>, Option<ProtocolError>) {
        let (mut parser, mut buffer, mut commands) = (Parser::default(), Vec::new(), Vec::new());
        for piece in input.chunks(piece_length) {
            buffer.extend_from_slice(piece);
            loop {
                let request = match parser.parse(&buffer, LIMITS) {
                    Ok(Some(request)) => request,
                    Ok(None) => break,
                    Err(error) => return (commands, Some(error)),
                };
                commands.push(request.iter_arguments_from(0).map(<[u8]>::to_vec).collect());
                buffer = buffer[request.bytes.len()..].to_vec();
            }
            assert!(
                buffer.len() < LIMITS.max_bytes + MAX_HEADER_BYTES,
                "an incomplete command exceeds the limit"
            );
        }
        (commands, None)
    }

    /// Mostly the protocol's own bytes, so that mutations reach every branch.
    fn generate_byte(random: &mut Rng) -> u8 {
        if random.u8(..4) == 0 { random.u8(..) } else { *random.choice(b"*$\r\n-0123456789").unwrap() }
    }

    fn generate_commands(random: &mut Rng) -> (Vec<Command>, Vec<u8>) {
        let generate_argument =
            |random: &mut Rng| Vec::from_fn(random.usize(..30), |_| generate_byte(random));
        let commands = Vec::from_fn(random.usize(1..5), |_| {
            Vec::from_fn(random.usize(1..=8), |_| generate_argument(random))
        });
        let encode = |command: &Command| redis::Cmd::new().arg(command).get_packed_command();
        let input = commands.iter().flat_map(encode).collect();
        (commands, input)
    }

    #[test]
    fn a_clients_commands_round_trip_however_they_are_split() {
        for seed in 0..2_000 {
            let mut random = Rng::with_seed(seed);
            let (commands, input) = generate_commands(&mut random);
            assert_eq!(parse_in_pieces(&input, random.usize(1..50)), (commands, None), "seed {seed}");
        }
    }

    #[test]
    fn mutated_input_never_panics_and_its_result_is_independent_of_the_split() {
        let mut error_count = 0;
        for seed in 0..10_000 {
            let mut random = Rng::with_seed(seed);
            let (_, mut input) = generate_commands(&mut random);
            for _ in 0..random.usize(1..4) {
                let start = random.usize(..=input.len());
                let end = input.len().min(start + random.usize(..3));
                input.splice(start..end, Vec::from_fn(random.usize(..12), |_| generate_byte(&mut random)));
            }
            let expected = parse_in_pieces(&input, usize::MAX);
            error_count += usize::from(expected.1.is_some());
            assert_eq!(parse_in_pieces(&input, random.usize(1..8)), expected, "seed {seed}");
        }
        assert!((5_000..10_000).contains(&error_count), "{error_count}");
    }

    #[test]
    fn malformed_or_oversized_input_is_rejected_at_its_header() {
        for (input, expected) in [
            ("GET / HTTP/1.1\r\n", "expected '*', got 'G'"),
            ("*1\r\n*1\r\n", "expected '$', got '*'"),
            ("*0\r\n", "1 to 8 arguments"),
            ("*9\r\n", "this one has 9"),
            ("*-1\r\n", "decimal digits"),
            ("*1\n", "decimal digits"),
            ("*99999999999", "decimal digits"),
            ("*1\r\n$9999999999\r\n", "exceeds 400 bytes"),
            ("*1\r\n$1\r\nabc", "does not end with CRLF"),
        ] {
            let message = parse_in_pieces(input.as_bytes(), 1).1.expect(input).to_string();
            assert!(message.contains(expected), "{input:?}: {message}");
        }
    }
}
