//! What becomes of a request whose parser misbehaves. Real files are read through the server, in `tests/`.
#![cfg(unix)]

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use tallow_media::{Error, FileReader};

#[tokio::test]
async fn a_crash_or_a_hang_is_the_files_fault_and_a_missing_program_is_not() {
    let (folder, pdf) = (tempfile::tempdir().unwrap(), [&b"%PDF-"[..], &[0; 1 << 20]].concat());
    let program = folder.path().join("parser");
    assert!(matches!(FileReader::new(&program).read(&pdf, None).await, Err(Error::Reader(_))));

    for (script, seconds, expected) in [("kill -SEGV $$", 60.0, "crashed"), ("exec sleep 600", 0.2, "took over")] {
        std::fs::write(&program, format!("#!/bin/sh\nulimit -c 0\n{script}\n")).unwrap();
        std::fs::set_permissions(&program, PermissionsExt::from_mode(0o755)).unwrap();
        let reader = FileReader { program: program.clone(), time_limit: Duration::from_secs_f32(seconds) };
        let outcome = reader.read(&pdf, None).await;
        assert!(matches!(&outcome, Err(Error::Refused(why)) if why.contains(expected)), "{outcome:?}");
    }
}
