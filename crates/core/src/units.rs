//! Durations, memory sizes and amounts, as people type them.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;
use std::time::Duration;

use serde::de::{self, Deserializer, Visitor};

/// Reads a value that may be written as a number or as text, through its `FromStr`.
pub(crate) fn from_scalar<'de, D, T>(deserializer: D, expected: &'static str) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err = String>,
{
    struct Scalar<T>(&'static str, PhantomData<T>);

    impl<T: FromStr<Err = String>> Visitor<'_> for Scalar<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(self.0)
        }
        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(E::custom)
        }
        fn visit_bool<E: de::Error>(self, truth: bool) -> Result<T, E> {
            self.visit_str(&truth.to_string())
        }
        fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }
        fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }
        fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }
    }

    deserializer.deserialize_any(Scalar(expected, PhantomData))
}

/// Gives a type with `FromStr` and `Display` its serde forms and its JSON schema.
macro_rules! scalar {
    ($name:ident, $expected:literal, $schema:tt) => {
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $crate::units::from_scalar(deserializer, $expected)
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let text = self.to_string();
                match text.parse() {
                    Ok(number) => serializer.serialize_u64(number),
                    Err(_) => serializer.serialize_str(&text),
                }
            }
        }

        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }
            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                let mut schema = schemars::json_schema!($schema);
                schema.insert("description".into(), $expected.into());
                schema
            }
        }
    };
}
pub(crate) use scalar;

/// A length of time: `90s`, `2h30m`, or Slurm's `12:00:00` and `1-12:00:00`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

scalar!(Span, "a duration such as 90s, 2h30m or 1-12:00:00", {"anyOf": [{"type": "string"}, {"const": 0}]});

const LONGEST_SPAN: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

impl FromStr for Span {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let text = typed.trim().to_lowercase();
        let unreadable = || format!("`{typed}` is not a duration; write it like 90s, 2h30m or 1-12:00:00");
        // Slurm reads a bare number as minutes and most other tools as seconds.
        if text.parse::<f64>().is_ok_and(|number| number.is_finite() && number > 0.0) {
            return Err(format!("`{typed}` has no unit; write {text}s, {text}m or {text}h"));
        }
        let duration = if text.contains([':', '-']) {
            let numbers: Result<Vec<u32>, _> =
                text.splitn(2, '-').flat_map(|part| part.split(':')).map(str::parse).collect();
            let has_days = text.split(':').next().is_some_and(|first| first.contains('-'));
            let [days, hours, minutes, seconds] = match (has_days, &numbers.map_err(|_| unreadable())?[..]) {
                (true, &[d, h]) => [d, h, 0, 0],
                (true, &[d, h, m]) => [d, h, m, 0],
                (true, &[d, h, m, s]) => [d, h, m, s],
                (false, &[h, m, s]) if !text.contains('-') => [0, h, m, s],
                (false, &[a, b]) if !text.contains('-') => {
                    return Err(format!("`{typed}` has two readings; write {a}h{b}m or {a}m{b}s"));
                }
                _ => return Err(unreadable()),
            }
            .map(u64::from);
            Duration::from_secs(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
        } else {
            humantime::parse_duration(&text).map_err(|_| unreadable())?
        };
        if duration > LONGEST_SPAN {
            return Err(format!("`{typed}` is longer than the limit of ten years"));
        }
        if duration.subsec_nanos() % 1_000_000 != 0 {
            return Err(format!("`{typed}` is finer than a millisecond; round it"));
        }
        Ok(Self(duration))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.0.as_secs();
        let millis = u64::from(self.0.subsec_millis());
        if seconds == 0 && millis == 0 {
            return f.write_str("0s");
        }
        let parts = [(seconds / 3600, "h"), (seconds / 60 % 60, "m"), (seconds % 60, "s"), (millis, "ms")];
        parts.iter().filter(|(count, _)| *count > 0).try_for_each(|(count, unit)| write!(f, "{count}{unit}"))
    }
}

/// A size in bytes. `200G` and `200GiB` are powers of 1024, as in Slurm and Docker; `200GB` is powers of 1000.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Memory(pub u64);

scalar!(Memory, "a size such as 512M, 200G or 1.5 GiB", {"type": "string"});

impl FromStr for Memory {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let mut text = typed.trim().to_lowercase();
        if text.parse::<f64>().is_ok_and(f64::is_finite) {
            return Err(format!("`{typed}` has no unit; write it like 512M or 200G"));
        }
        if text.ends_with(['k', 'm', 'g', 't', 'p']) {
            text.push_str("ib");
        }
        match text.parse::<bytesize::ByteSize>() {
            Ok(size) if (1..1 << 60).contains(&size.as_u64()) => Ok(Self(size.as_u64())),
            _ => Err(format!("`{typed}` is not a size; write it like 512M, 200G or 1.5 GiB")),
        }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
        let (shift, unit) =
            units.into_iter().find(|(shift, _)| self.0.trailing_zeros() >= *shift).unwrap_or((0, "B"));
        write!(f, "{}{unit}", self.0 >> shift)
    }
}

/// A number of CPUs or GPUs, to a thousandth.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amount {
    thousandths: u32,
}

scalar!(Amount, "a number such as 4 or 0.5", {"type": "number", "minimum": 0});

impl Amount {
    pub fn whole(count: u16) -> Self {
        Self { thousandths: u32::from(count) * 1000 }
    }

    pub fn of_thousandths(thousandths: u32) -> Self {
        Self { thousandths }
    }

    pub fn thousandths(self) -> u32 {
        self.thousandths
    }

    pub fn rounded_up(self) -> u32 {
        self.thousandths.div_ceil(1000)
    }
}

impl FromStr for Amount {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        match typed.trim().parse::<f64>() {
            Ok(number) if number > 0.0 && number < 0.001 => {
                Err(format!("`{typed}` is too little; write 0 or at least 0.001"))
            }
            Ok(number) if (0.0..=100_000.0).contains(&number) => {
                Ok(Self { thousandths: (number * 1000.0).round() as u32 })
            }
            _ => Err(format!("`{typed}` is not a number from 0 to 100000; write it like 4 or 0.5")),
        }
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", f64::from(self.thousandths) / 1000.0)
    }
}

/// Kubernetes' quantities: `2`, `500m`, `4Gi`, `1G` (a power of 1000) or `1e3`.
pub fn kubernetes_quantity(text: &str) -> Option<f64> {
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let power =
        |prefix: &str| "kMGTPE".find(prefix).filter(|_| prefix.len() == 1).map(|place| place as i32 + 1);
    let factor = match &text[number.len()..] {
        "" => 1.0,
        "m" => 1e-3,
        "Ki" => 1024.0,
        suffix => match suffix.strip_suffix('i') {
            Some(prefix) => 1024_f64.powi(power(prefix).filter(|power| *power > 1)?),
            None => 1000_f64.powi(power(suffix)?),
        },
    };
    number.parse::<f64>().ok().map(|number| number * factor).filter(|amount| (0.0..1e18).contains(amount))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_people_type_them() {
        for (text, seconds) in [
            ("90s", 90),
            ("2h30m", 9000),
            ("2H 30M", 9000),
            ("1.5h", 5400),
            ("3 days", 259_200),
            ("0", 0),
            ("12:00:00", 43_200),
            ("1-12", 129_600),
            ("1-12:30", 131_400),
            ("1-12:00:05", 129_605),
        ] {
            let span: Span = text.parse().unwrap();
            assert_eq!(span.0.as_secs(), seconds, "{text}");
            assert_eq!(span.to_string().parse(), Ok(span));
        }
    }

    #[test]
    fn doubtful_durations_are_refused_with_the_fix() {
        for (text, advice) in [
            ("30", "30s, 30m or 30h"),
            ("10:30", "10h30m or 10m30s"),
            ("-5s", "write it like"),
            ("1:2-3", "write it like"),
            ("1-2-3", "write it like"),
            ("5 parsecs", "write it like"),
            ("", "write it like"),
            ("4000000000-00", "ten years"),
            ("500us", "round it"),
        ] {
            let message = text.parse::<Span>().unwrap_err();
            assert!(message.contains(advice), "{text}: {message}");
        }
    }

    #[test]
    fn sizes_read_as_slurm_and_docker_read_them() {
        for (text, bytes) in [
            ("200G", 200 << 30),
            ("1 GiB", 1 << 30),
            ("1.5g", 3 << 29),
            ("512Mi", 512 << 20),
            ("2GB", 2_000_000_000),
            ("1001B", 1001),
        ] {
            let memory: Memory = text.parse().unwrap();
            assert_eq!(memory.0, bytes, "{text}");
            assert_eq!(memory.to_string().parse(), Ok(memory));
        }
        for text in ["200", "0G", "-1G", "12 bananas", "1,5G", "", "99999999999999P"] {
            assert!(text.parse::<Memory>().is_err(), "{text}");
        }
    }

    #[test]
    fn amounts_keep_fractions() {
        assert_eq!("0.5".parse::<Amount>().unwrap().thousandths(), 500);
        assert_eq!("2.1".parse::<Amount>().unwrap().rounded_up(), 3);
        assert_eq!(Amount::whole(4).to_string(), "4");
        for text in ["-1", "nan", "inf", "four", "0.0004"] {
            assert!(text.parse::<Amount>().is_err(), "{text}");
        }
    }
}
