//! Python's dictionaries as Rust's typed options, and back. A mistake is reported under the option's own name.

use std::fmt::{self, Display};

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, Expected, IntoDeserializer, Unexpected, Visitor};
use serde_json::Value;

/// An argument that is read as a `T`. `None` is an absent `Option`.
pub struct Typed<T>(pub T);

impl<'py, T: DeserializeOwned> FromPyObject<'_, 'py> for Typed<T> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let given = Given { name: "the options".into(), value: object.to_owned() };
        match T::deserialize(given.clone()).map_err(|refusal| given.explain(refusal)) {
            Ok(options) => Ok(Self(options)),
            Err(Refusal::Raised(error)) => Err(error),
            Err(_) => unreachable!("`explain` makes every refusal an exception"),
        }
    }
}

/// Plain data, which becomes dictionaries, lists, strings and numbers.
pub struct Plain(pub Value);

impl Plain {
    pub fn of(value: &impl serde::Serialize) -> Self {
        Self(serde_json::to_value(value).expect("options are plain data"))
    }
}

impl<'py> IntoPyObject<'py> for Plain {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self.0 {
            Value::Null => py.None().into_bound_py_any(py),
            Value::Bool(flag) => flag.into_bound_py_any(py),
            Value::Number(number) => match number.as_i128() {
                Some(whole) => whole.into_bound_py_any(py),
                None => number.as_f64().into_bound_py_any(py),
            },
            Value::String(text) => text.into_bound_py_any(py),
            Value::Array(items) => PyList::new(py, items.into_iter().map(Plain))?.into_bound_py_any(py),
            Value::Object(entries) => {
                let dictionary = PyDict::new(py);
                entries.into_iter().try_for_each(|(key, value)| dictionary.set_item(key, Plain(value)))?;
                dictionary.into_bound_py_any(py)
            }
        }
    }
}

#[derive(Clone)]
struct Given<'py> {
    name: String,
    value: Bound<'py, PyAny>,
}

#[derive(Debug, thiserror::Error)]
enum Refusal {
    /// Each of these two says what the value should have been.
    #[error("{0}")]
    Type(String),
    #[error("{0}")]
    Value(String),
    #[error("{0}")]
    Other(String),
    #[error(transparent)]
    Raised(#[from] PyErr),
}

impl de::Error for Refusal {
    fn custom<T: Display>(message: T) -> Self {
        Self::Other(message.to_string())
    }

    fn invalid_type(_: Unexpected, expected: &dyn Expected) -> Self {
        Self::Type(InWords(expected).to_string())
    }

    fn invalid_value(_: Unexpected, expected: &dyn Expected) -> Self {
        Self::Value(format!("{} within its limits", InWords(expected)))
    }

    fn unknown_variant(_: &str, expected: &'static [&'static str]) -> Self {
        Self::Value(format!("one of '{}'", expected.join("', '")))
    }
}

/// Serde names number types as Rust does.
struct InWords<'a>(&'a dyn Expected);

impl Display for InWords<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.0.to_string().as_str() {
            "i64" | "u64" | "usize" => formatter.write_str("an integer"),
            "f64" => formatter.write_str("a number"),
            other => formatter.write_str(other),
        }
    }
}

impl<'py> Given<'py> {
    fn explain(&self, refusal: Refusal) -> Refusal {
        let shown = || self.value.repr().map(|text| text.to_string().chars().take(80).collect::<String>());
        let message = |wanted| format!("{} must be {wanted}, not {}", self.name, shown().unwrap_or_default());
        Refusal::Raised(match refusal {
            Refusal::Type(wanted) => PyTypeError::new_err(message(wanted)),
            Refusal::Value(wanted) => PyValueError::new_err(message(wanted)),
            Refusal::Other(message) => PyValueError::new_err(format!("{}: {message}", self.name)),
            Refusal::Raised(error) => error,
        })
    }

    fn entries(
        dictionary: &Bound<'py, PyDict>,
    ) -> MapDeserializer<'static, std::vec::IntoIter<(String, Self)>, Refusal> {
        let entry = |(key, value): (Bound<PyAny>, _)| (key.to_string(), Self { name: key.to_string(), value });
        MapDeserializer::new(dictionary.iter().map(entry).collect::<Vec<_>>().into_iter())
    }

    fn visit<V: Visitor<'static>>(&self, visitor: V) -> Result<V::Value, Refusal> {
        let value = &self.value;
        if value.is_none() {
            visitor.visit_unit()
        } else if let Ok(text) = value.cast::<PyString>() {
            visitor.visit_str(&text.to_cow()?)
        } else if let Ok(dictionary) = value.cast::<PyDict>() {
            visitor.visit_map(Self::entries(dictionary))
        } else if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
            let name = format!("each of {}", self.name);
            let items = value.try_iter()?.map(|item| item.map(|value| Self { name: name.clone(), value }));
            visitor.visit_seq(SeqDeserializer::new(items.collect::<PyResult<Vec<_>>>()?.into_iter()))
        } else if let Ok(flag) = value.extract() {
            visitor.visit_bool(flag)
        } else if let Ok(whole) = value.extract::<i128>() {
            match (i64::try_from(whole), u64::try_from(whole)) {
                (Ok(signed), _) => visitor.visit_i64(signed),
                (_, Ok(unsigned)) => visitor.visit_u64(unsigned),
                _ => Err(Refusal::Value("within 64 bits".into())),
            }
        } else if let Ok(number) = value.extract() {
            visitor.visit_f64(number)
        } else {
            Err(de::Error::invalid_type(Unexpected::Other("an object"), &visitor))
        }
    }
}

impl de::Deserializer<'static> for Given<'_> {
    type Error = Refusal;

    fn deserialize_any<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value, Refusal> {
        self.visit(visitor).map_err(|refusal| self.explain(refusal))
    }

    /// A switch takes what Python's `if` does.
    fn deserialize_bool<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value, Refusal> {
        visitor.visit_bool(self.value.is_truthy()?)
    }

    fn deserialize_option<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value, Refusal> {
        if self.value.is_none() {
            return visitor.visit_none();
        }
        visitor.visit_some(self.clone()).map_err(|refusal| self.explain(refusal))
    }

    /// A name, or a dictionary of one name and its value.
    fn deserialize_enum<V: Visitor<'static>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Refusal> {
        let variant = match self.value.cast::<PyDict>() {
            Ok(dictionary) => visitor.visit_enum(MapAccessDeserializer::new(Self::entries(dictionary))),
            Err(_) => visitor.visit_enum(self.value.to_string().into_deserializer()),
        };
        variant.map_err(|refusal| self.explain(refusal))
    }

    serde::forward_to_deserialize_any! {
        <W: Visitor<'static>>
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct newtype_struct seq tuple
        tuple_struct map struct identifier ignored_any
    }
}

impl IntoDeserializer<'static, Refusal> for Given<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
