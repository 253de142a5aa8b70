//! The characters and words of the training captions, so that any script works.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;
use unicode_segmentation::UnicodeSegmentation;

use crate::error::{Result, ensure};

pub const MOST_CHARACTERS: usize = 2000;
/// Only the commonest words are kept.
const MOST_WORDS: usize = 50_000;
/// From this many words on, one that occurs once is left out: it is a slip, or too rare to mean anything.
const LARGE_CORPUS: usize = 200_000;

/// Token 0 is padding, and token 1 is anything unknown.
pub const SPECIAL_TOKENS: i64 = 2;
/// English words that describe nothing on their own.
const FUNCTION_WORDS: &[&str] =
    &["a", "an", "and", "are", "has", "have", "in", "is", "it", "its", "of", "on", "that", "the", "this", "with"];

#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "Lists", into = "Lists")]
pub struct Vocabulary(Arc<Shared>);

/// Configurations are cloned freely, and most never read a caption.
struct Shared {
    lists: Lists,
    characters: HashMap<char, i64>,
    words: OnceLock<HashMap<String, i64>>,
}

/// Commonest first.
#[derive(Clone, Serialize, Deserialize)]
struct Lists {
    characters: String,
    words: Vec<String>,
}

impl From<Lists> for Vocabulary {
    fn from(lists: Lists) -> Self {
        let characters = lists.characters.chars().zip(SPECIAL_TOKENS..).collect();
        Self(Arc::new(Shared { characters, words: OnceLock::new(), lists }))
    }
}

impl From<Vocabulary> for Lists {
    fn from(vocabulary: Vocabulary) -> Self {
        vocabulary.0.lists.clone()
    }
}

/// A caption's words, joined by single spaces. Case, punctuation and Unicode form make no difference.
fn normalised(caption: &str) -> String {
    caption.nfkc().collect::<String>().to_lowercase().unicode_words().collect::<Vec<_>>().join(" ")
}

/// The items that occur at least `least` times.
fn commonest_first<T: Ord + std::hash::Hash>(items: impl Iterator<Item = T>, least: i64) -> impl Iterator<Item = T> {
    let mut counts = HashMap::new();
    items.for_each(|item| *counts.entry(item).or_insert(0i64) -= 1);
    let mut ranked: Vec<(i64, T)> = counts.into_iter().map(|(item, count)| (count, item)).collect();
    ranked.sort();
    ranked.into_iter().take_while(move |(count, _)| -count >= least).map(|(_, item)| item)
}

pub fn check_length(caption: &str) -> Result<()> {
    ensure!(
        caption.chars().nth(MOST_CHARACTERS).is_none(),
        "the caption that starts {:?} is over {MOST_CHARACTERS} characters long; shorten it",
        caption.chars().take(40).collect::<String>()
    );
    Ok(())
}

impl Vocabulary {
    fn words(&self) -> &HashMap<String, i64> {
        self.0.words.get_or_init(|| self.0.lists.words.iter().cloned().zip(SPECIAL_TOKENS..).collect())
    }

    pub fn of(captions: &[String]) -> Result<Self> {
        captions.iter().try_for_each(|caption| check_length(caption))?;
        let texts: Vec<String> = captions.iter().map(|caption| normalised(caption)).collect();
        let all_words = || texts.iter().flat_map(|text| text.split_whitespace());
        let least = if all_words().count() >= LARGE_CORPUS { 2 } else { 1 };
        let words: Vec<String> = commonest_first(all_words(), least).take(MOST_WORDS).map(String::from).collect();
        ensure!(!words.is_empty(), "the captions hold no words");
        Ok(Lists { characters: commonest_first(texts.iter().flat_map(|text| text.chars()), 1).collect(), words }.into())
    }

    /// This vocabulary, followed by the new words and characters of `captions`. Every token keeps its number.
    pub fn extended(&self, captions: &[String]) -> Result<Self> {
        let mut lists = self.0.lists.clone();
        let Lists { characters, words } = Self::of(captions)?.into();
        lists.characters.extend(characters.chars().filter(|character| !self.0.characters.contains_key(character)));
        lists.words.extend(words.into_iter().filter(|word| !self.words().contains_key(word)));
        Ok(lists.into())
    }

    pub fn unknown_share(&self, captions: &[String]) -> f64 {
        let texts: Vec<String> = captions.iter().map(|caption| normalised(caption)).collect();
        let words = || texts.iter().flat_map(|text| text.split_whitespace());
        words().filter(|&word| !self.words().contains_key(word)).count() as f64 / words().count().max(1) as f64
    }

    pub fn tokens(&self, by_word: bool) -> i64 {
        let known = if by_word { self.0.lists.words.len() } else { self.0.lists.characters.chars().count() };
        SPECIAL_TOKENS + known as i64
    }

    /// At least one token. Unknown characters are left out, as they would only break up the known ones.
    pub fn encode(&self, caption: &str, by_word: bool) -> Result<Vec<i64>> {
        check_length(caption)?;
        let text = normalised(caption);
        let tokens: Vec<i64> = if by_word {
            text.split_whitespace().map(|word| self.words().get(word).copied().unwrap_or(1)).collect()
        } else {
            text.chars().filter_map(|character| self.0.characters.get(&character).copied()).collect()
        };
        Ok(if tokens.is_empty() { vec![1] } else { tokens })
    }

    /// Refuses a caption of which no word is known, function words aside: the image would have nothing to do with it.
    pub fn check(&self, caption: &str) -> Result<()> {
        check_length(caption)?;
        let text = normalised(caption);
        let (known, unknown): (Vec<&str>, Vec<&str>) =
            text.split_whitespace().partition(|&word| self.words().contains_key(word));
        let is_all_known = !known.is_empty() && unknown.is_empty();
        ensure!(
            is_all_known || known.iter().any(|word| !FUNCTION_WORDS.contains(word)),
            "the model knows no word of the caption {caption:?}. It was trained on captions with words such as: {}",
            self.0.lists.words[..self.0.lists.words.len().min(24)].join(", ")
        );
        Ok(())
    }
}
