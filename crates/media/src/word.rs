//! Word's markup as plain text, in which numbers keep their meaning and cells their columns.

use roxmltree::Node;

/// Word's own limit.
const MAX_COLUMNS: usize = 63;

/// A paragraph is a line. So is a table's row, with tabs between its cells.
pub fn write(node: Node, text: &mut String) {
    let (start, name) = (text.len(), node.tag_name().name());
    let parent = node.parent().map_or("", |parent| parent.tag_name().name());
    let outer_setting = |name| setting(node.parent()?, name);
    let note = |after| attribute(node, "id").map(|id| format!("[^{id}]{after}"));
    let columns = |property| setting(node, property).and_then(|count| count.parse::<usize>().ok());
    let tabs = |count: Option<usize>| "\t".repeat(count.unwrap_or(0).min(MAX_COLUMNS));
    match name {
        "t" => return text.extend(node.text()),
        "tab" | "ptab" => return text.push('\t'),
        "br" | "cr" => return text.push('\n'),
        "noBreakHyphen" => return text.push('-'),
        "footnoteReference" | "endnoteReference" => return text.extend(note("")),
        // Notes with a type are the rules that part the others from the page.
        "footnote" | "endnote" if attribute(node, "type").is_some() => return,
        "footnote" | "endnote" => text.extend(note(": ")),
        "pPr" if node.children().any(|child| child.tag_name().name() == "numPr") => return text.push_str("- "),
        // Formatting, what tracked changes have removed, and a second copy of a drawing for older programs.
        "pPr" | "del" | "moveFrom" | "Fallback" => return,
        "tr" => *text += &tabs(columns("gridBefore")),
        "nary" => *text += setting(node, "chr").unwrap_or("∫"),
        "d" => *text += setting(node, "begChr").unwrap_or("("),
        "r" if let Some(mark) = script_mark(node) => return write_script(node, mark, text),
        // The terms within an equation's brackets, and a matrix's rows and cells.
        "e" | "mr" if node.prev_sibling_element().is_some_and(|last| last.tag_name() == node.tag_name()) => {
            *text += match name {
                _ if parent == "d" => outer_setting("sepChr").unwrap_or("|"),
                "mr" => "; ",
                _ => ", ",
            };
        }
        _ => {}
    }
    node.children().for_each(|child| write(child, text));
    match name {
        "p" => text.push('\n'),
        "tc" => {
            let cell = text.split_off(start);
            *text += &cell.trim_end().replace(['\n', '\t'], " ");
            *text += &tabs(columns("gridSpan").max(Some(1)));
        }
        "tr" if text.len() > start => {
            text.pop();
            text.push('\n');
        }
        "sup" => group(text, start, "^", ""),
        "sub" => group(text, start, "_", ""),
        "num" => group(text, start, "", if outer_setting("type") == Some("noBar") { " atop " } else { "/" }),
        "den" => group(text, start, "", ""),
        "deg" => group(text, start, "root ", " of "),
        "e" if parent == "rad" => group(text, start, "√", ""),
        "e" if parent == "nary" => group(text, start, " ", ""),
        // Or 1½ would read as 11/2, and ½x as 1/2x.
        "f" if text[..start].ends_with(char::is_numeric) => group(text, start, " ", ""),
        "f" => group(text, start, "", ""),
        "d" => *text += setting(node, "endChr").unwrap_or(")"),
        _ => {}
    }
}

/// What shows that a run is raised or lowered.
fn script_mark(run: Node) -> Option<&'static str> {
    match setting(run, "vertAlign").filter(|_| run.tag_name().name() == "r")? {
        "superscript" => Some("^"),
        "subscript" => Some("_"),
        _ => None,
    }
}

/// Word splits runs anywhere, so the first of several that are alike writes them all.
fn write_script(run: Node, mark: &str, text: &mut String) {
    let (start, is_alike) = (text.len(), |other: &Node| script_mark(*other) == Some(mark));
    if run.prev_siblings().skip(1).find(Node::has_children).as_ref().is_some_and(is_alike) {
        return;
    }
    let runs = run.next_siblings().filter(Node::has_children).take_while(is_alike);
    runs.flat_map(|run| run.children()).for_each(|child| write(child, text));
    if !text[start..].starts_with("[^") {
        group(text, start, mark, "");
    }
}

/// Marks the text from `start` on, in brackets if it is more than one character.
fn group(text: &mut String, start: usize, before: &str, after: &str) {
    let inner = text.split_off(start);
    match inner.trim().chars().count() {
        0 => *text += &inner,
        1 => text.extend([before, &inner, after]),
        _ => text.extend([before, "(", &inner, ")", after]),
    }
}

/// The value of a property, such as a cell's `tcPr/gridSpan`.
fn setting<'a>(node: Node<'a, '_>, name: &str) -> Option<&'a str> {
    let properties = node.children().filter(|child| child.tag_name().name().ends_with("Pr"));
    attribute(properties.flat_map(|all| all.children()).find(|one| one.tag_name().name() == name)?, "val")
}

/// In any namespace.
fn attribute<'a>(node: Node<'a, '_>, name: &str) -> Option<&'a str> {
    node.attributes().find(|attribute| attribute.name() == name).map(|attribute| attribute.value())
}
