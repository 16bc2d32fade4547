//! A repeated broadcast is compared by its bytes.

use blockyard::{BlockManager, ErrorKind, StorageLevel};

/// 32 bytes whose digest does not depend on `text`: XXH3 ignores the 8 bytes after its default secret.
fn create_piece(text: &[u8; 8]) -> Vec<u8> {
    [&0xb8fe_6c39_23a4_4bbe_u64.to_be_bytes()[..], text, &[0; 16]].concat()
}

#[tokio::test]
async fn another_value_with_the_same_digests_does_not_fill_in_a_lost_piece() {
    let directory = tempfile::tempdir().unwrap();
    let manager = BlockManager::builder(directory.path()).open().await.unwrap();
    let [first, second] = [b"pay=0001", b"pay=9999"].map(|text| create_piece(text).repeat(2));
    let broadcast = |value: &[u8]| {
        manager.broadcast_in_pieces(1, value.to_vec(), 32, StorageLevel::MEMORY_ONLY)
    };
    broadcast(&first).await.unwrap();
    manager.remove("broadcast_1_piece0").await.unwrap();
    assert_eq!(broadcast(&second).await.unwrap_err().kind(), ErrorKind::Conflict);
    assert!(manager.read_broadcast(1).await.is_err());
    broadcast(&first).await.unwrap();
    assert_eq!(*manager.read_broadcast(1).await.unwrap().unwrap(), first);
}
