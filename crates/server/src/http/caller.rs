use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{StatusCode, header};

use super::{Api, Refusal};
use crate::access::Rights;

/// Someone with a valid token.
pub(super) struct Caller(pub Arc<Rights>);

/// Someone with the main token.
pub(super) struct Owner;

impl FromRequestParts<Arc<Api>> for Caller {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, api: &Arc<Api>) -> Result<Self, Refusal> {
        let unauthorized = |message| Refusal::new(StatusCode::UNAUTHORIZED, message);
        let (_, token) = (request.headers.get(header::AUTHORIZATION))
            .and_then(|value| str::from_utf8(value.as_bytes()).ok()?.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or_else(|| unauthorized("send the header `Authorization: Bearer <token>`"))?;
        api.tokens.rights(token.trim()).map(Self).ok_or_else(|| unauthorized("the token is wrong"))
    }
}

impl FromRequestParts<Arc<Api>> for Owner {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, api: &Arc<Api>) -> Result<Self, Refusal> {
        match *Caller::from_request_parts(request, api).await?.0 {
            Rights::All => Ok(Self),
            Rights::Limited { .. } => Err(Refusal::forbidden("use this route")),
        }
    }
}
