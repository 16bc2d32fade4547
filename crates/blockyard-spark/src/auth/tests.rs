use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use ring::digest::{SHA256, digest};
use serde_json::Value;

use super::*;
use crate::link::{Socket, Transport};
use crate::vectors::{all, bytes, text};

fn policy(secret: &str, engine: Option<(Version, Cipher)>) -> Policy {
    Policy { secret: secret.to_owned(), engine, allows_sasl: true }
}

#[test]
fn sasl_proves_the_secret_as_spark_does_and_names_what_to_use_for_encryption() {
    for vector in all("sasl") {
        let [first, second] = &vector["rounds"].as_array().unwrap()[..] else { panic!() };
        let nonce = text(&first["server_token"]).split('"').nth(3).unwrap();
        let finish = |secret: &str| {
            let mut gate = Gate::Closed(Some(nonce.to_owned()));
            let answer = gate.shake(Some(&policy(secret, None)), &bytes(&second["request_hex"]));
            assert_eq!(gate.admit(text(&vector["appId"])).is_ok(), answer.is_ok());
            assert!(gate.admit("another").is_err());
            answer.map(|(token, _)| token)
        };
        if vector["qop"] == "auth" {
            assert_eq!(sasl::challenge(nonce), first["server_token"]);
            assert_eq!(
                finish(text(&vector["secret"])).unwrap(),
                text(&second["server_token"]).as_bytes()
            );
            assert_eq!(finish("another").unwrap_err(), wrong_secret());
        } else {
            assert!(
                finish(text(&vector["secret"]))
                    .unwrap_err()
                    .message()
                    .contains("spark.network.crypto.enabled")
            );
        }
    }
}

#[test]
fn a_recorded_sasl_exchange_cannot_be_replayed() {
    let (vector, mut gate) = (&all("sasl")[0], Gate::Closed(None));
    let policy = policy(text(&vector["secret"]), None);
    let mut play = |round: usize| {
        gate.shake(Some(&policy), &bytes(&vector["rounds"][round]["request_hex"])).map(drop)
    };
    assert_eq!([play(0), play(1)], [Ok(()), Err(wrong_secret())]);
}

fn respond(vector: &Value, secret: &str) -> Result<(Vec<u8>, Keys)> {
    let version = if vector["version"] == 1 { Version::One } else { Version::Two };
    let cipher = if text(&vector["cipher"]).contains("CTR") { Cipher::Ctr } else { Cipher::Gcm };
    let random = ["private_key_hex", "salt_hex", "nonce_hex"]
        .map(|key| bytes(&vector["server"][key]))
        .concat();
    engine::respond(
        secret,
        &bytes(&vector["challenge_hex"]),
        version,
        cipher,
        random.try_into().unwrap(),
    )
}

/// The service's end, and a client's that has sent `wire`.
fn connected(vector: &Value, wire: &[u8]) -> (Box<dyn Transport>, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    client.write_all(wire).and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
    let (_, keys) = respond(vector, text(&vector["secret"])).unwrap();
    (keys.wrap(Box::new(Socket(listener.accept().unwrap().0.into()))), client)
}

fn joined(writes: &Value, key: &str) -> Vec<u8> {
    writes.as_array().unwrap().iter().take(2).flat_map(|it| bytes(&it[key])).collect()
}

#[test]
fn the_auth_engine_and_its_ciphers_give_sparks_bytes() {
    for vector in all("auth_engine") {
        let (response, keys) = respond(&vector, text(&vector["secret"])).unwrap();
        assert_eq!(
            (response, &keys.session),
            (bytes(&vector["response_hex"]), &bytes(&vector["session_key_hex"]))
        );
        assert_eq!(respond(&vector, "another").err(), Some(wrong_secret()));

        let (received, sent) = (&vector["client_to_server"], &vector["server_to_client"]);
        let (mut service, mut client) = connected(&vector, &joined(received, "wire_hex"));
        let mut plain = vec![0; joined(received, "plain_hex").len()];
        plain.chunks_mut(7).for_each(|part| service.read_exact(part).unwrap());
        assert_eq!(plain, joined(received, "plain_hex"));

        if let Cipher::Ctr = keys.cipher {
            let mut wire = joined(sent, "plain_hex");
            service.write_all(&wire).and_then(|()| client.read_exact(&mut wire)).unwrap();
            assert_eq!(wire, joined(sent, "wire_hex"));
            continue;
        }
        for write in sent.as_array().unwrap() {
            let (plain, start, sha) = match write["plain_length"].as_u64() {
                Some(len) => (
                    (0..len).map(|it| (it % 251) as u8).collect(),
                    bytes(&write["wire_prefix_hex"]),
                    bytes(&write["wire_sha256_hex"]),
                ),
                None => (
                    bytes(&write["plain_hex"]),
                    bytes(&write["wire_hex"]),
                    digest(&SHA256, &bytes(&write["wire_hex"])).as_ref().to_vec(),
                ),
            };
            let record = ciphers::seal_record(&keys.session, &plain, &start[9..]);
            assert_eq!(digest(&SHA256, &record).as_ref(), sha);
            let mut read = vec![0; plain.len()];
            connected(&vector, &record).0.read_exact(&mut read).unwrap();
            assert!(read == plain);
        }
    }
}

#[test]
fn no_changed_byte_of_a_gcm_record_is_read() {
    let vector = &all("auth_engine")[3];
    let intact = bytes(&vector["client_to_server"][0]["wire_hex"]);
    for at in 0..intact.len() {
        let mut wire = intact.clone();
        wire[at] ^= 1;
        assert!(connected(vector, &wire).0.read(&mut [0]).is_err(), "byte {at}");
    }
}
