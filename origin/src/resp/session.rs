//! A connection's state, and how each command changes it or adds to the pipeline.

use std::sync::Arc;

use bytes::Bytes;

use super::command::Command;
use super::handshake::{Handshake, build_info_reply, build_unauthenticated_error, handle_select};
use super::parser::{Limits, Parser, Request};
use super::pipeline::Pipeline;
use super::reply::Reply;
use super::transaction::Transaction;
use crate::config::secrets::Tokens;

pub struct Session {
    pub handshake: Handshake,
    pub has_quit: bool,
    transaction: Option<Transaction>,
}

impl Session {
    pub fn new(tokens: Arc<Tokens>) -> Self {
        Self { handshake: Handshake::new(tokens), has_quit: false, transaction: None }
    }

    pub fn get_limits(&self) -> Limits {
        if self.handshake.is_authenticated { Limits::AUTHENTICATED } else { Limits::UNAUTHENTICATED }
    }

    /// Adds exactly one reply for `request` to `pipeline`.
    pub fn plan_request(&mut self, request: Request, pipeline: &mut Pipeline) {
        let command = Command::identify(request);
        let is_allowed = self.handshake.is_authenticated
            || matches!(command, Ok(Command::Auth | Command::Hello | Command::Quit));
        if !is_allowed {
            return pipeline.push_reply(build_unauthenticated_error());
        }
        let is_queued =
            !matches!(command, Ok(Command::Multi | Command::Exec | Command::Discard | Command::Quit));
        let outcome = match &mut self.transaction {
            Some(transaction) if is_queued => {
                let reply = command.and_then(|_| transaction.queue_request(request));
                if reply.is_err() {
                    *transaction = Transaction::Aborted;
                }
                reply.map(Some)
            }
            _ => command.and_then(|command| self.run_command(command, request, pipeline)),
        };
        if let Ok(Some(reply)) | Err(reply) = outcome {
            pipeline.push_reply(reply);
        }
    }

    /// Returns the reply, or `None` if it has added to `pipeline` instead.
    fn run_command(
        &mut self,
        command: Command,
        request: Request,
        pipeline: &mut Pipeline,
    ) -> Result<Option<Reply>, Reply> {
        let reply = match command {
            Command::Key(command) => return pipeline.push_command(command, request).map(|()| None),
            Command::Exec => return self.plan_transaction(pipeline).map(|()| None),
            Command::Auth => self.handshake.handle_auth(request)?,
            Command::Hello => {
                let reply = self.handshake.handle_hello(request)?;
                pipeline.push_protocol(self.handshake.protocol);
                reply
            }
            Command::Client => self.handshake.handle_client(request)?,
            Command::Select => handle_select(request)?,
            Command::Info => build_info_reply(),
            Command::Describe => Reply::Array(Vec::new()),
            Command::Ping | Command::Echo => {
                let message = request.get_argument(1).map(Bytes::copy_from_slice);
                message.map_or(Reply::Status("PONG"), Reply::Bulk)
            }
            Command::Multi if self.transaction.is_some() => {
                return Err(Reply::from_error("ERR", "MULTI calls can not be nested"));
            }
            Command::Multi => {
                self.transaction = Some(Transaction::new());
                Reply::OK
            }
            Command::Discard => {
                self.end_transaction("DISCARD")?;
                Reply::OK
            }
            Command::Quit => {
                self.has_quit = true;
                Reply::OK
            }
        };
        Ok(Some(reply))
    }

    fn end_transaction(&mut self, command_name: &str) -> Result<Transaction, Reply> {
        self.transaction
            .take()
            .ok_or_else(|| Reply::from_error("ERR", format_args!("{command_name} without MULTI")))
    }

    fn plan_transaction(&mut self, pipeline: &mut Pipeline) -> Result<(), Reply> {
        let Transaction::Open { encoded, command_count, .. } = self.end_transaction("EXEC")? else {
            return Err(Reply::from_error("EXECABORT", "Transaction discarded because of previous errors."));
        };
        pipeline.push_array_header(command_count);
        let (mut parser, mut input) = (Parser::default(), &encoded[..]);
        while let Ok(Some(request)) = parser.parse(input, Limits::AUTHENTICATED) {
            input = &input[request.bytes.len()..];
            self.plan_request(request, pipeline);
        }
        Ok(())
    }
}
