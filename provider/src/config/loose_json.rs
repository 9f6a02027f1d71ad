//! The JSON that protobuf's parser takes, rewritten as standard JSON.
//!
//! The manual promises `#` comments, and parameters such as `1.10` and `0755` as they are spelled.
//! A JSON5 parser would refuse the comments and `0755`, and would read `1.10` as `1.1`.

/// Longer than any number. Without a limit, a run of digits would be read anew from each.
const MAX_SCALAR_BYTES: usize = 64;

/// Rewrites comments, single quotes, bare keys and trailing commas as JSON. Numbers and booleans
/// among parameters are quoted here, while their spelling is known. Lines keep their numbers.
pub(super) fn strict(text: &str) -> String {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '$';
    let (mut json, mut chars) = (String::new(), text.chars());
    let mut in_parameters = false;
    loop {
        let here = chars.as_str();
        if let Some(after) = past_comment(here) {
            chars = after.chars();
            continue;
        }
        if in_parameters && let Some((scalar, after)) = split_scalar(here) {
            json.extend(["\"", scalar, "\""]);
            chars = after.chars();
            continue;
        }
        let Some(c) = chars.next() else { break };
        let rest = chars.as_str();
        match c {
            ',' if past_blanks(rest).starts_with(['}', ']']) => {}
            '{' | '}' => {
                let key = json.trim_end().trim_end_matches(':').trim_end();
                let names = ["\"create_parameters\"", "\"createParameters\""];
                in_parameters = c == '{' && names.iter().any(|name| key.ends_with(name));
                json.push(c);
            }
            '"' | '\'' => {
                json.push('"');
                while let Some(inner) = chars.next().filter(|inner| *inner != c) {
                    match (inner, (inner == '\\').then(|| chars.next()).flatten()) {
                        (_, Some('\'')) => json.push('\''),
                        (_, Some(escaped)) => json.extend(['\\', escaped]),
                        ('"', None) => json.push_str("\\\""),
                        (_, None) => json.push(inner),
                    }
                }
                json.push('"');
            }
            _ if is_word(c) => {
                let after = rest.trim_start_matches(is_word);
                let is_key = past_blanks(after).starts_with(':');
                let quote = if is_key { "\"" } else { "" };
                let tail = &rest[..rest.len() - after.len()];
                json += &format!("{quote}{c}{tail}{quote}");
                chars = after.chars();
            }
            _ => json.push(c),
        }
    }
    json
}

/// What follows the comment that `text` starts with, from its line's end on.
fn past_comment(text: &str) -> Option<&str> {
    let comment = text.strip_prefix('#').or_else(|| text.strip_prefix("//"))?;
    Some(comment.trim_start_matches(|c| c != '\n'))
}

fn past_blanks(mut text: &str) -> &str {
    while let Some(after) = past_comment(text.trim_start()) {
        text = after;
    }
    text.trim_start()
}

/// The number or boolean that `text` starts with, and the rest.
fn split_scalar(text: &str) -> Option<(&str, &str)> {
    if !text.starts_with(|c: char| c.is_ascii_digit() || "-tf".contains(c)) {
        return None;
    }
    let is_part = |byte: &u8| byte.is_ascii_alphanumeric() || b"_$.+-".contains(byte);
    let length = (text.bytes().take(MAX_SCALAR_BYTES)).position(|byte| !is_part(&byte))?;
    let (word, after) = text.split_at_checked(length)?;
    (matches!(word, "true" | "false") || word.parse::<f64>().is_ok()).then_some((word, after))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    fn any_json() -> impl Strategy<Value = Value> {
        const TEXT: &str = r#"(?s)([\\"'#/,:{}\]]|.){0,8}"#;
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            any::<f64>().prop_map(Value::from),
            TEXT.prop_map(Value::from),
        ];
        leaf.prop_recursive(3, 24, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((TEXT, inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #[test]
        fn json_keeps_its_value_with_or_without_comments(
            value in any_json(),
            comment in "(#|//)[^\n]{0,8}",
        ) {
            let (compact, pretty) = (value.to_string(), format!("{value:#}"));
            prop_assert_eq!(&strict(&compact), &compact);
            prop_assert_eq!(strict(&pretty.replace('\n', &format!("{comment}\n"))), pretty);
        }

        #[test]
        fn any_text_keeps_its_lines(
            text in r#"(?s)(createParameters:\{|[\\"'#/,:{}\]\n1.-]|true|.){0,40}"#,
        ) {
            prop_assert_eq!(strict(&text).matches('\n').count(), text.matches('\n').count());
        }
    }
}
