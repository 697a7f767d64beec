//! The checks that a request passes before any key lookup, in the same order at the edge and the origin.

use crate::key::KeyRule;
use crate::problem::{Problem, READ_METHODS};
use crate::target::{Keys, Target, is_read};

/// A request on a read-only route.
pub struct ReadRequest<'a> {
    method: &'a str,
    target: Result<Target<'a>, Problem>,
}

/// The first check that a request failed. The edge leaves some of these to the origin.
#[derive(Debug, PartialEq, Eq)]
pub enum AdmissionError {
    Limited(Problem),
    WrongMethod { may_be_preflight: bool },
    BadTarget(Problem),
    UnknownResource,
    BadKey(Problem),
}

impl<'a> ReadRequest<'a> {
    /// `target` is the path with its query.
    pub fn new(method: &'a str, target: &'a str) -> Self {
        Self { method, target: Target::parse(target) }
    }

    /// Returns the resource name, or an empty string if the target is malformed.
    pub fn get_resource_name(&self) -> &'a str {
        self.target.as_ref().map_or("", |target| target.resource)
    }

    /// Checks the rate limit, the method, the target and the keys. The limit comes first so that invalid
    /// requests are counted too. `charge` receives the request's cost, and `rule` is its resource's key rule.
    pub fn admit(
        self,
        charge: impl FnOnce(u32) -> Result<(), Problem>,
        rule: Option<&KeyRule>,
    ) -> Result<Keys, AdmissionError> {
        charge(self.get_cost()).map_err(AdmissionError::Limited)?;
        if !is_read(self.method) {
            return Err(AdmissionError::WrongMethod {
                may_be_preflight: self.method == "OPTIONS" && self.target.is_ok(),
            });
        }
        let target = self.target.map_err(AdmissionError::BadTarget)?;
        target.parse_keys(rule.ok_or(AdmissionError::UnknownResource)?).map_err(AdmissionError::BadKey)
    }

    /// Returns the rate-limit cost: the key count of a valid read, otherwise 1.
    pub fn get_cost(&self) -> u32 {
        match &self.target {
            Ok(target) if is_read(self.method) => target.count_max_keys() as u32,
            _ => 1,
        }
    }
}

impl From<AdmissionError> for Problem {
    fn from(failure: AdmissionError) -> Self {
        match failure {
            AdmissionError::Limited(problem)
            | AdmissionError::BadTarget(problem)
            | AdmissionError::BadKey(problem) => problem,
            AdmissionError::WrongMethod { .. } => Self::method_not_allowed(READ_METHODS),
            AdmissionError::UnknownResource => Self::NO_ROUTE,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;
    use crate::key::KeyKind;

    #[test]
    fn batch_costs_one_per_key_and_invalid_request_costs_one() {
        let requests = [("GET", "/tags?keys=a,b%2Cc"), ("OPTIONS", "/tags?keys=a,b,c"), ("GET", "//")];
        assert_eq!(requests.map(|(method, target)| ReadRequest::new(method, target).get_cost()), [3, 1, 1]);
    }

    #[test]
    fn limit_is_checked_before_the_method_the_target_and_the_key() {
        let rule = KeyRule::from(KeyKind::Integer { min: 1, max: 9 });
        let admit = |method, target, rule| ReadRequest::new(method, target).admit(|_| Ok(()), rule);
        let limited = ReadRequest::new("PUT", "//").admit(|_| Err(Problem::bad_request("")), None);
        assert_matches!(limited, Err(AdmissionError::Limited(_)));
        assert_eq!(admit("PUT", "//", None), Err(AdmissionError::WrongMethod { may_be_preflight: false }));
        assert_matches!(admit("GET", "//", None), Err(AdmissionError::BadTarget(_)));
        assert_eq!(admit("GET", "/users/x", None), Err(AdmissionError::UnknownResource));
        assert_matches!(admit("GET", "/users/x", Some(&rule)), Err(AdmissionError::BadKey(_)));
        assert!(admit("HEAD", "/users/7", Some(&rule)).is_ok());
    }
}
