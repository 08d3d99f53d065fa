//! Joins one stream to another.

use std::io::{self, Read, Write};

/// `io::copy` would splice, which keeps a pipe locked against its reader while it waits for more.
pub fn copy_as_it_comes(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut block = vec![0; 1 << 18];
    while let count @ 1.. = from.read(&mut block)? {
        to.write_all(&block[..count])?;
    }
    Ok(())
}
