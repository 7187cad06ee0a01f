//! Finds the keys that leave a terminal: `~` and `.` at the start of a line, as in ssh.

#[derive(Default)]
pub struct Keys {
    is_within_line: bool,
    has_tilde: bool,
}

impl Keys {
    /// Gives what to send, and whether the user has asked to leave.
    pub fn take(&mut self, typed: &[u8]) -> (Vec<u8>, bool) {
        let mut sent = Vec::with_capacity(typed.len());
        for &key in typed {
            match (std::mem::take(&mut self.has_tilde), key) {
                (true, b'.') => return (sent, true),
                (true, b'~') => sent.push(key),
                (true, _) => sent.extend([b'~', key]),
                (false, b'~') if !self.is_within_line => self.has_tilde = true,
                (false, _) => sent.push(key),
            }
            self.is_within_line = !b"\r\n".contains(&key);
        }
        (sent, false)
    }
}

#[test]
fn only_a_tilde_at_the_start_of_a_line_counts() {
    let mut keys = Keys::default();
    assert_eq!(keys.take(b"a~.\r~/x\r~~.\r~"), (b"a~.\r~/x\r~.\r".to_vec(), false));
    assert_eq!(keys.take(b".rest"), (vec![], true));
}
