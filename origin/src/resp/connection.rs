//! One connection's input and output. It goes on reading while replies wait, because most clients send a whole
//! pipeline before they read any reply.

use std::io;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;

use arc_swap::ArcSwap;
use nullgate_shared::replica::Arrival;
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use super::keyspace::Keyspace;
use super::output::Output;
use super::parser::Parser;
use super::pipeline::Pipeline;
use super::reply::Reply;
use super::session::Session;
use crate::base::clock;
use crate::config::secrets::Tokens;
use crate::listener::{Accepted, Phase, close_lingering};

/// The least free space for a read, and what an idle connection's buffer shrinks to.
const READ_BYTES: usize = 16 << 10;
/// Up to this much input that has already arrived shares one read barrier.
const MAX_READ_AHEAD_BYTES: usize = 1 << 20;
/// With this many bytes of unread replies, no further command is read.
const MAX_UNREAD_REPLY_BYTES: usize = 32 << 20;

#[derive(Clone, Copy)]
enum State {
    /// The input has no complete command.
    Reading,
    /// The input may have commands, which arrived before this.
    Executing(Arrival),
    /// The connection closes once its replies are written.
    Closing { has_unread_input: bool },
}

struct Connection {
    stream: TcpStream,
    peer: IpAddr,
    phase: Arc<Mutex<Phase>>,
    keyspace: Arc<ArcSwap<Keyspace>>,
    state: State,
    input: Vec<u8>,
    parser: Parser,
    session: Session,
    output: Output,
}

pub async fn serve_connection(accepted: Accepted, tokens: Arc<Tokens>, keyspace: Arc<ArcSwap<Keyspace>>) {
    let Accepted { stream, peer, phase, stop, .. } = accepted;
    let mut connection = Connection {
        stream,
        peer,
        phase,
        keyspace,
        state: State::Reading,
        input: Vec::new(),
        parser: Parser::default(),
        session: Session::new(tokens),
        output: Output::default(),
    };
    let outcome = connection.run(&stop).await;
    if let (Ok(()), State::Closing { has_unread_input: true }) = (outcome, connection.state) {
        close_lingering(connection.stream).await;
    }
}

impl Connection {
    async fn run(&mut self, stop: &CancellationToken) -> io::Result<()> {
        let mut stopped = pin!(stop.cancelled());
        loop {
            self.output.write_available(&self.stream)?;
            let max_unread_bytes =
                if self.session.handshake.is_authenticated { MAX_UNREAD_REPLY_BYTES } else { 0 };
            let has_capacity = self.output.get_byte_count() <= max_unread_bytes;
            match self.state {
                State::Executing(arrival) if has_capacity => {
                    self.set_phase(Phase::Answering);
                    self.execute_pipeline(arrival).await;
                    continue;
                }
                State::Closing { .. } if self.output.is_empty() => return Ok(()),
                _ => {}
            }

            let now = clock::get_monotonic_time();
            let is_idle = self.input.is_empty() && self.output.is_empty();
            self.set_phase(if is_idle { Phase::Idle(now) } else { Phase::AwaitingClient(now) });
            if self.input.is_empty() {
                self.input.shrink_to(READ_BYTES);
            }
            self.input.reserve(READ_BYTES);
            let is_reading = matches!(self.state, State::Reading);
            let (mut reader, writer) = self.stream.split();
            tokio::select! {
                biased;
                () = &mut stopped, if is_reading => self.state = State::Closing { has_unread_input: false },
                ready = writer.writable(), if !self.output.is_empty() => ready?,
                length = reader.read_buf(&mut self.input), if is_reading && has_capacity => self.accept_input(length?),
            }
        }
    }

    /// Before authentication the phase stays as it is, so that no traffic extends `client_timeout`.
    fn set_phase(&self, phase: Phase) {
        if self.session.handshake.is_authenticated {
            *self.phase.lock() = phase;
        }
    }

    /// Follows a read of `length` bytes into the input.
    fn accept_input(&mut self, length: usize) {
        if length == 0 {
            self.state = State::Closing { has_unread_input: false };
            return;
        }
        while self.session.handshake.is_authenticated
            && self.input.len() == self.input.capacity()
            && self.input.len() < MAX_READ_AHEAD_BYTES
        {
            self.input.reserve(READ_BYTES);
            // The next read reports an error or the end of the stream again.
            self.stream.try_read_buf(&mut self.input).ok();
        }
        self.state = State::Executing(self.keyspace.load().reads.get_arrival());
    }

    /// Executes the commands at the start of the input, as many as one pipeline takes.
    async fn execute_pipeline(&mut self, arrival: Arrival) {
        let keyspace = self.keyspace.load_full();
        let mut pipeline = Pipeline::new(&keyspace, self.session.handshake.protocol);
        let (mut offset, mut command_count) = (0, 0);
        while matches!(self.state, State::Executing(_)) && !pipeline.is_full() {
            match self.parser.parse(&self.input[offset..], self.session.get_limits()) {
                Ok(Some(request)) => {
                    offset += request.bytes.len();
                    command_count += 1;
                    self.session.plan_request(request, &mut pipeline);
                    if self.session.has_quit {
                        self.state = State::Closing { has_unread_input: offset < self.input.len() };
                    }
                }
                Ok(None) => self.state = State::Reading,
                Err(error) => {
                    command_count += 1;
                    pipeline.push_reply(Reply::from_error("ERR", format_args!("Protocol error: {error}")));
                    self.state = State::Closing { has_unread_input: true };
                }
            }
        }
        self.input.drain(..offset);
        if command_count > 0 {
            self.output.push(pipeline.execute(command_count, self.peer, arrival).await);
        }
    }
}
