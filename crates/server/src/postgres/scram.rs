//! The server's side of SCRAM-SHA-256 (RFC 5802, RFC 7677), without channel binding.

use std::num::NonZeroU32;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD as BASE64, Engine as _};
use ring::digest::{Digest, SHA256, digest};
use ring::{hmac, pbkdf2};
use subtle::ConstantTimeEq;
use uuid::Uuid;

use crate::access::{Rights, Tokens};

pub(super) const MECHANISM: &str = "SCRAM-SHA-256";
const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).unwrap();

/// All tokens share one salt, since the client's proof is the first hint at which one it holds.
pub(super) struct Verifiers {
    salt: Uuid,
    each: Vec<Verifier>,
}

struct Verifier {
    stored_key: Digest,
    server_key: hmac::Tag,
    rights: Arc<Rights>,
}

/// An exchange after its first round.
pub(super) struct Challenge {
    pub server_first: String,
    client_first_bare: String,
    /// How the client's last message must begin.
    binding_and_nonce: String,
}

impl Verifiers {
    pub fn new(tokens: &Tokens) -> Self {
        let salt = Uuid::new_v4();
        let each = tokens.0.iter().map(|(token, rights)| {
            let (mut salted, password) = ([0; 32], token.expose().as_bytes());
            pbkdf2::derive(
                pbkdf2::PBKDF2_HMAC_SHA256,
                ITERATIONS,
                salt.as_ref(),
                password,
                &mut salted,
            );
            Verifier {
                stored_key: digest(&SHA256, sign(&salted, "Client Key").as_ref()),
                server_key: sign(&salted, "Server Key"),
                rights: rights.clone(),
            }
        });
        Self { salt, each: each.collect() }
    }

    pub fn challenge(&self, client_first: &[u8]) -> Option<Challenge> {
        let (header, bare) = str::from_utf8(client_first).ok()?.split_at_checked(3)?;
        let client_nonce = bare.split(',').nth(1)?.strip_prefix("r=")?;
        let nonce = format!("{client_nonce}{}", Uuid::new_v4().simple());
        ["n,,", "y,,"].contains(&header).then(|| Challenge {
            server_first: format!("r={nonce},s={},i={ITERATIONS}", BASE64.encode(self.salt)),
            client_first_bare: bare.into(),
            binding_and_nonce: format!("c={},r={nonce}", BASE64.encode(header)),
        })
    }

    /// The rights of the token that the client proves to hold, and the server's own proof.
    pub fn verify(&self, first: &Challenge, client_final: &[u8]) -> Option<(Arc<Rights>, String)> {
        let (unsigned, proof) = str::from_utf8(client_final).ok()?.rsplit_once(",p=")?;
        let proof = BASE64.decode(proof).ok().filter(|_| unsigned == first.binding_and_nonce)?;
        let transcript = format!("{},{},{unsigned}", first.client_first_bare, first.server_first);
        let verifier = self.each.iter().find(|Verifier { stored_key, .. }| {
            let signature = sign(stored_key.as_ref(), &transcript);
            let client_key =
                Vec::from_iter(proof.iter().zip(signature.as_ref()).map(|(a, b)| a ^ b));
            digest(&SHA256, &client_key).as_ref().ct_eq(stored_key.as_ref()).into()
        })?;
        let signature = sign(verifier.server_key.as_ref(), &transcript);
        Some((verifier.rights.clone(), format!("v={}", BASE64.encode(signature))))
    }
}

fn sign(key: &[u8], text: &str) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes())
}
