//! Follows a shell line's quotes and brackets, so that what is put into it can be made to stay text.

/// Reads each part of a line once, however many places in it are asked about.
#[derive(Default)]
pub(crate) struct Scanner {
    read: usize,
    /// Innermost last. Beside what [`Self::innermost`] gives, `#` is a comment and `\` an escape.
    open: Vec<char>,
    previous: Option<char>,
}

impl Scanner {
    /// What the end of `start` is inside of: a quote, `(` for a command, or `+` for arithmetic.
    ///
    /// `start` must begin with the text of the call before.
    pub fn innermost(&mut self, start: &str) -> Option<char> {
        start[self.read..].chars().for_each(|c| self.take(c));
        self.read = start.len();
        self.open.iter().copied().rfind(|opener| !matches!(opener, '#' | '\\'))
    }

    /// Like [`Self::innermost`], for quotes alone.
    pub fn open_quote(&mut self, start: &str) -> Option<char> {
        self.innermost(start).filter(|opener| matches!(opener, '"' | '\''))
    }

    fn take(&mut self, c: char) {
        let (open, previous) = (&mut self.open, self.previous.unwrap_or(' '));
        match (open.last().copied(), c) {
            // An escaped character means nothing to the next one either.
            (Some('\\'), _) => {
                open.pop();
                return;
            }
            (Some('\''), '\'') | (Some('"'), '"') | (Some('(' | '+'), ')') | (Some('#'), '\n') => {
                _ = open.pop()
            }
            (Some('\'' | '#'), _) => {}
            (_, '\\') => open.push(c),
            (Some('"'), '(') if previous != '$' => {}
            (Some('+'), '(') if previous != '$' => open.push('+'),
            (Some('('), '(') if previous == '(' => drop(open.splice(open.len() - 1.., ['+', '+'])),
            (_, '(') => open.push(c),
            (Some('"' | '+'), _) => {}
            (_, '#') if previous.is_whitespace() => open.push(c),
            (_, '"' | '\'') => open.push(c),
            _ => {}
        }
        self.previous = Some(c);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_read_in_pieces_ends_where_it_does_when_read_at_once() {
        for (line, inside) in [
            ("# one\n# it's another\necho ", None),
            ("echo \\' \"it's $(cat '", Some('\'')),
            ("echo \"$(( (1 + ", Some('+')),
            ("echo \"$((1)) (", Some('"')),
            ("(echo a\\ #'", Some('\'')),
        ] {
            let mut scanner = Scanner::default();
            let in_pieces = (0..=line.len()).map(|end| scanner.innermost(&line[..end])).collect::<Vec<_>>();
            assert_eq!([in_pieces[line.len()], Scanner::default().innermost(line)], [inside; 2], "{line}");
        }
    }
}
