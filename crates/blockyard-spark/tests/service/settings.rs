//! Settings, and who gets in.

use blockyard_spark::SparkListener;

use crate::support::{Service, assert_fails, eventually, text, texts};

#[test]
fn with_a_secret_nothing_is_answered_before_the_handshake() {
    let mut service = Service::start();
    let (_, files) = service.with_executor();
    service.settings.secret_file = Some(service.home.path().join("secret"));
    std::fs::write(service.home.path().join("secret"), "\u{feff}a secret\r\n").unwrap();
    service.restart().unwrap();

    let mut client = service.connect();
    assert_fails(client.register("2", &files), "spark.authenticate=true");
    assert_fails(client.call(&[&[10], &text("app"), &texts(&["1"])]), "spark.authenticate=true");
    // A client that tries the AuthEngine first falls back to SASL on the same connection.
    assert_fails(client.call(&[&[0xfb], &text("app")]), "spark.network.crypto.enabled");
    assert!(client.call(&[&[0xea], &text("app"), &text("")]).unwrap().starts_with(b"realm="));
    let guess = text("cnonce=\"c\",response=0,qop=auth");
    assert_fails(client.call(&[&[0xea], &text("app"), &guess]), "secret differs");
    assert_fails(client.receive(), "closed");

    // Talking does not put off the deadline for the handshake.
    service.settings.conf = vec!["spark.network.timeout=1s".into()];
    service.restart().unwrap();
    let mut client = service.connect();
    eventually(|| client.call(&[&[77]]) == Err("closed".into()));
}

#[test]
fn a_setting_that_cannot_work_is_refused_with_its_cause() {
    let mut service = Service::start();
    for (conf, cause) in [
        ("spark.network.crypto.enabled", "KEY=VALUE"),
        ("spark.network.crypto.enabld=true", "\"spark.network.crypto.enabld\" is not a setting"),
        (" Spark.Network.Crypto.Enabled = TRUE ", "--spark-secret-file"),
        ("spark.authenticate=yes", "true or false"),
        ("spark.authenticate.secret=shown", "--spark-secret-file"),
        ("spark.authenticate.enableSaslEncryption=true", "spark.network.crypto.enabled=true"),
        ("spark.network.crypto.cipher=AES/CBC", "AES/GCM/NoPadding"),
        ("spark.ssl.rpc.enabled=true", "spark.ssl.rpc.privateKey"),
        ("spark.ssl.rpc.keyStore=store.jks", "PEM"),
        ("spark.network.timeout=soon", "120s"),
    ] {
        service.settings.conf = vec![conf.to_owned()];
        let error = service.restart().unwrap_err();
        assert!(error.message().contains(cause), "{conf}: {error}");
    }
    service.settings.conf =
        vec!["spark.shuffle.service.db.enabled=true".into(), "spark.network.timeout=1".into()];
    service.restart().unwrap();
    assert_fails(service.connect().receive(), "closed");

    let exposed = service.yard.wait(SparkListener::bind("0.0.0.0:0", &service.settings));
    assert!(exposed.err().unwrap().message().contains("--spark-secret-file"));
}
