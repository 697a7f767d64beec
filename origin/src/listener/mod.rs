//! What the listeners of every protocol share: accepting connections, within limits on their number and idle time.

mod accept;
mod idle;

pub use self::accept::{Accepted, Listener, close_lingering};
pub use self::idle::Phase;
