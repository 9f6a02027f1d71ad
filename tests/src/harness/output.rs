//! What a command printed.

use std::{fmt, process::ExitStatus};

use serde_json::Value;

/// A command that has ended.
#[must_use = "check how the command ended"]
pub struct Output {
    pub command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Asserts the exit code 0, and returns the JSON.
    #[track_caller]
    pub fn ok(&self) -> Value {
        self.exits(0)
    }

    /// Asserts the exit code, and returns the JSON.
    #[track_caller]
    pub fn exits(&self, code: i32) -> Value {
        assert_eq!(self.code(), Some(code), "{self}");
        self.json()
    }

    /// Asserts the exit code 1 with this refusal's word, and returns its message.
    #[track_caller]
    pub fn refused(&self, word: &str) -> String {
        self.error(1, word)
    }

    /// Asserts an exit code and an error's word, and returns the message.
    #[track_caller]
    pub fn error(&self, code: i32, word: &str) -> String {
        let json = self.exits(code);
        assert_eq!(json["error"]["code"], word, "{self}");
        json["error"].text("message")
    }

    /// `None` if a signal ended the command.
    pub fn code(&self) -> Option<i32> {
        self.status.code()
    }

    /// Standard output, which must be one JSON value.
    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_str(&self.stdout) {
            Ok(json) => json,
            Err(error) => panic!("not one JSON value ({error}): {self}"),
        }
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (command, status) = (&self.command, self.status);
        write!(f, "`{command}`, {status}\n{}{}", self.stdout, self.stderr)
    }
}

/// Reads JSON strictly: a misspelt key fails the test, where indexing would give null.
pub trait Fields {
    #[track_caller]
    fn field(&self, key: &str) -> &Value;
    #[track_caller]
    fn text(&self, key: &str) -> String;
    #[track_caller]
    fn number(&self, key: &str) -> u64;
    /// The elements of an array.
    #[track_caller]
    fn items(&self) -> &[Value];
    /// One string from each object of an array, sorted. Nulls are left out.
    #[track_caller]
    fn column(&self, key: &str) -> Vec<String>;
}

impl Fields for Value {
    fn field(&self, key: &str) -> &Value {
        let Some(value) = self.get(key) else {
            panic!("there is no {key} in {self:#}");
        };
        value
    }

    fn text(&self, key: &str) -> String {
        let Some(text) = self.field(key).as_str() else {
            panic!("{key} is not a string in {self:#}");
        };
        text.to_owned()
    }

    fn number(&self, key: &str) -> u64 {
        let Some(number) = self.field(key).as_u64() else {
            panic!("{key} is not a number in {self:#}");
        };
        number
    }

    fn items(&self) -> &[Value] {
        let Some(items) = self.as_array() else {
            panic!("not an array: {self:#}");
        };
        items
    }

    fn column(&self, key: &str) -> Vec<String> {
        let present = self.items().iter().filter(|it| !it.field(key).is_null());
        let mut column: Vec<_> = present.map(|item| item.text(key)).collect();
        column.sort();
        column
    }
}

/// Asserts that a message mentions every one of `parts`.
#[track_caller]
pub fn assert_contains(text: impl AsRef<str>, parts: &[&str]) {
    let text = text.as_ref();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}
