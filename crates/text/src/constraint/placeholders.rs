//! Lexemes that Dwell builds itself, since Lark cannot say them or llguidance would be slow to compile them. In a
//! grammar's text, a literal stands for each.

use std::collections::HashMap;

use llguidance::derivre::RegexAst;
use llguidance::earley::lexerspec::LexerSpec;

use super::budget::Budget;
use super::multiples::{self, Multiples, Searches};
use super::notation::literal;
use super::patterns::Patterns;

/// A placeholder is this, and then its index in binary.
const MARK: &str = "\0lexeme";
const INDEX_BITS: usize = 20;

/// A finished grammar.
pub(super) struct Source {
    pub(super) text: String,
    pub(super) placeholders: Placeholders,
}

#[derive(Default)]
pub(super) struct Placeholders {
    /// Each with the index of its placeholder.
    regexes: Vec<(usize, RegexAst)>,
    numbers: Vec<(usize, Multiples)>,
    /// The regexes are tried here first, since there is no lexer yet.
    trial: Patterns,
}

impl Placeholders {
    pub(super) fn is_empty(&mut self, regex: &RegexAst, min_len: usize, budget: &Budget) -> Result<bool, String> {
        self.trial.is_empty(regex, min_len, budget)
    }

    /// The literal for a regex that [`Patterns`] can build.
    pub(super) fn regex(&mut self, regex: RegexAst) -> String {
        self.regexes.push((self.len(), regex));
        placeholder(self.len() - 1)
    }

    pub(super) fn number(&mut self, multiples: Multiples) -> String {
        self.numbers.push((self.len(), multiples));
        placeholder(self.len() - 1)
    }

    fn len(&self) -> usize {
        self.regexes.len() + self.numbers.len()
    }

    /// Replaces each lexeme that is a placeholder.
    pub(super) fn fill_in(self, lexer: &mut LexerSpec, budget: &Budget) -> Result<Searches, String> {
        // Each new lexeme is compared with all the earlier ones.
        budget.spend(self.len() * lexer.lexemes.len() / 1024)?;
        let (mut patterns, mut built) = (Patterns::default(), HashMap::new());
        std::mem::swap(&mut patterns.builder, &mut lexer.regex_builder);
        for (index, regex) in self.regexes {
            built.insert(index, patterns.build(&regex, budget)?);
        }
        lexer.regex_builder = patterns.builder;
        // Numbers come last, since they can make do with the work that is left.
        let (indices, mut numbers): (Vec<_>, Vec<_>) = self.numbers.into_iter().unzip();
        let searches = multiples::fit(&mut numbers, budget)?;
        for (index, number) in indices.into_iter().zip(numbers) {
            built.insert(index, number.regex(&mut lexer.regex_builder, budget)?);
        }

        let mut lexemes = std::mem::take(&mut lexer.lexemes);
        // A new lexeme gets the next index unless an earlier one equals it. None equals the first, which is for white space.
        let filler = lexemes[0].clone();
        for lexeme in &mut lexemes {
            let index = index(|text| lexer.has_forced_bytes(lexeme, text.as_bytes()));
            if let Some(&regex) = index.and_then(|index| built.get(&index)) {
                budget.spend(0)?;
                lexer.current_class = lexeme.class();
                lexer
                    .add_greedy_lexeme(String::new(), RegexAst::ExprRef(regex), false, None, usize::MAX)
                    .map_err(|error| error.to_string())?;
                *lexeme = lexer.lexemes.pop().expect("one was added");
            }
            lexer.lexemes.push(filler.clone());
        }
        lexer.lexemes = lexemes;
        Ok(searches)
    }
}

fn placeholder(index: usize) -> String {
    literal(&format!("{MARK}{index:0INDEX_BITS$b}"))
}

/// Reads a placeholder's index from a lexeme, which tells only whether it begins with a text.
fn index(begins: impl Fn(&str) -> bool) -> Option<usize> {
    let longer = |text: String, _| ["0", "1"].into_iter().map(|bit| text.clone() + bit).find(|text| begins(text));
    let text = (0..INDEX_BITS).try_fold(MARK.to_owned(), longer)?;
    usize::from_str_radix(&text[MARK.len()..], 2).ok()
}
