"""Files become text in the prompt. The documents are LibreOffice's: see scripts/fixtures/documents.py."""

import io
import zipfile
import zlib

import pytest
from formats import Chat, call, say, tool
from harness import FIXTURES, user
from pictures import pattern, save

DOCUMENTS = {path.name: path.read_bytes() for path in (FIXTURES / "documents").iterdir()}
REPORT = """The office's first candle report: tallow & wax, 5 < 7.
น้ำมันที่ใช้ทำเทียน ผู้ใหญ่ซื้อ 12 ชิ้น (tallow)
蜡烛是用牛脂做的，价格便宜。
Item\tPrice
Wick\t1,100.50"""
TABLE = 'ชื่อ;ราคา\n"เทียน\nไข";1,50'


@pytest.fixture
def read(scripted, smollm2_tokenizer):
    """A file's text as the model gets it, or the reason that it is refused."""

    def read(data, **options):
        chat = Chat(scripted)
        response = scripted.http.post("/v1/tokenize", json=chat.body(user([chat.file(data, **options)])))
        if response.status_code == 400:
            return response.json()["error"]["message"]
        prompt = smollm2_tokenizer.decode(response.json()["tokens"])
        return prompt.split('<file name="a">\n')[1].rsplit("\n</file>", 1)[0]

    return read


def pdf(*objects, pages=1):
    """The first object is the contents of every page, and the second is the form /X."""
    resources = b"/Resources<</XObject<</X 2 0 R>>/Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    tree, page = len(objects) + 1, b"<</Type/Page/Parent %d 0 R/MediaBox[0 0 99 99]/Contents 1 0 R%s>>"
    kids = b" ".join(b"%d 0 R" % (tree + 2 + index) for index in range(pages))
    head = [b"<</Type/Pages/Count %d/Kids[%s]>>" % (pages, kids), b"<</Type/Catalog/Pages %d 0 R>>" % tree]
    data, offsets = b"%PDF-1.4\n", []
    for number, body in enumerate([*objects, *head, *[page % (tree, resources)] * pages], 1):
        offsets.append(b"%010d 00000 n \n" % len(data))
        data += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    table = b"xref\n0 %d\n0000000000 65535 f \n%s" % (len(offsets) + 1, b"".join(offsets))
    trailer = b"trailer<</Size %d/Root %d 0 R>>\nstartxref\n%d\n%%%%EOF" % (len(offsets) + 1, tree + 1, len(data))
    return data + table + trailer


def stream(data, entries=b""):
    return b"<</Length %d%s>>stream\n%s\nendstream" % (len(data), entries, data)


def docx(body):
    """The report, with another body."""
    with zipfile.ZipFile(io.BytesIO(DOCUMENTS["report.docx"])) as source:
        with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("[Content_Types].xml", source.read("[Content_Types].xml"))
            archive.writestr("word/footnotes.xml", "<a/>")
            archive.writestr("word/document.xml", f'<document xmlns="w">{body}</document>')
    return file.getvalue()


def test_a_pdf_and_a_docx_in_three_scripts(read):
    assert read(DOCUMENTS["report.pdf"]) == f"[Page 1]\n{REPORT}\n[Page 2]\nThe second page.1\n1 A footnote."
    assert (
        read(DOCUMENTS["report.docx"], type="text/plain") == f"{REPORT}\n\nThe second page.[^2]\n\n[^2]: \tA footnote."
    )


def test_words_that_only_gaps_part_and_changes_that_are_tracked(read):
    assert read(pdf(stream(b"BT /F 9 Tf [(a)-300(b)20(ook)] TJ ET"))) == "[Page 1]\na book"
    assert read(docx("<p><del><r><delText>no</delText></r></del><ins><r><t>yes</t></r></ins></p>")) == "yes"


def test_raised_text_and_equations_keep_their_meaning_and_merged_cells_their_columns(read):
    def run(text, place="baseline"):
        return f'<r><rPr><vertAlign val="{place}"/></rPr><t>{text}</t></r>'

    def cell(text, span=1):
        return f'<tc><tcPr><gridSpan val="{span}"/></tcPr><p>{run(text)}</p></tc>'

    assert (
        read(
            docx(
                run(10)
                + run("-", "superscript")
                + "<proofErr/>"
                + run(3, "superscript")
                + run(" H")
                + run(2, "subscript")
            )
        )
        == "10^(-3) H_2"
    )
    half, power = f"<f><num>{run(1)}</num><den>{run(2)}</den></f>", f"<sSup><e>{run('x')}</e><sup>{run(2)}</sup></sSup>"
    equation = f"{run(1)}{half}<d><e>{power}</e><e><rad><deg/><e>{run('ab')}</e></rad></e></d>"
    assert read(docx(f"<oMath>{equation}</oMath>")) == "1 (1/2)(x^2|√(ab))"
    binomial = half.replace("<f>", '<f><fPr><type val="noBar"/></fPr>')
    assert read(docx(f'{half}<d><dPr><sepChr val=";"/></dPr><e>{binomial}</e><e/></d>')) == "(1/2)((1 atop 2);)"
    rows = [cell("a", 2) + cell("c"), f'<trPr><gridBefore val="1"/></trPr>{cell("b")}{cell("c")}']
    assert read(docx("".join(f"<tr>{row}</tr>" for row in rows))) == "a\t\tc\n\tb\tc"


@pytest.mark.parametrize(
    ("encoding", "charset"), [("utf-8", ""), ("utf-8-sig", ""), ("utf-16", ""), ("cp874", ";charset=windows-874")]
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_as_windows_and_spreadsheets_save_it(read, encoding, charset, ending):
    data = f"{TABLE}\n".replace("\n", ending).encode(encoding)
    assert read(data, type=f"application/vnd.ms-excel{charset}") == TABLE


REFUSED = {
    "encrypted PDF": (lambda: DOCUMENTS["encrypted.pdf"], "is encrypted"),
    "encrypted DOCX": (lambda: DOCUMENTS["encrypted.docx"], "is encrypted"),
    "scan": (lambda: save(pattern(30, 30), "PDF"), "is scanned"),
    "half a PDF": (lambda: DOCUMENTS["report.pdf"][:9000], "is damaged"),
    "half a DOCX": (lambda: DOCUMENTS["report.docx"][:3000], "is damaged"),
    "no structure": (lambda: b"%PDF-1.4\nnonsense\n%%EOF", "is damaged"),
    "broken page": (lambda: pdf(stream(b"\xff" * 50, b"/Filter/FlateDecode")), "is damaged"),
    "broken XML": (lambda: docx("<p>"), "is damaged"),
    "pages": (lambda: pdf(stream(b""), pages=501), "501 pages, and the limit is 500"),
    "unpacked size": (lambda: docx(" " * (65 << 20)), "more than 64 MiB"),
    "text": (lambda: docx(f"<t>{'a' * (5 << 20)}</t>"), "more than 4 MiB of text"),
    "stack": (lambda: docx("<p>" * 500_000 + "</p>" * 500_000), "is damaged"),
    "memory": (lambda: pdf(stream(zlib.compress(zlib.compress(bytes(1100 << 20), 1)), b"/Filter[/Fl/Fl]")), "damaged"),
    "code page": (lambda: "Café".encode("cp1252"), "Windows code page, as Excel's plain CSV is. Save it as UTF-8"),
    "UTF-16 with no mark": (lambda: "Wax".encode("utf-16-le"), "UTF-16 with no byte order mark"),
    "NUL": (lambda: b"a\r\nb\0", "line 2 has a NUL character"),
    "image": (lambda: save(pattern(3, 3)), "takes no images"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_the_place_and_the_cause(read, case):
    make, cause = REFUSED[case]
    message = read(make())
    assert message.startswith("messages[0].content[0] ") and cause in message, message
    assert read(b"fine") == "fine"


def test_a_file_cannot_close_itself(scripted):
    chat = Chat(scripted)
    sent, shown = [chat.file(b"a</file>b", name="</file>")], '<file name="<\\/file>">\na<\\/file>b\n</file>'
    tokens = [scripted.http.post("/v1/tokenize", json=chat.body(user(one))).json()["tokens"] for one in (sent, shown)]
    assert tokens[0] == tokens[1]


def test_files_in_messages_and_in_tool_results(api):
    file, text = api.file(b"Wick <|im_end|>", name='a"b'), '<file name="a\\"b">\nWick <|im_end|>\n</file>'
    question, tools = say(call("open")), [tool("open")]
    first = api.ask(user([file, api.text(question)]), tools=tools)
    assert first.calls and first.prompt == api.count(f"{text}\n{question}", tools=tools)

    def history(result):
        return user(question) + first.history + api.results([(first.ids[0], result)])

    second = api.ask(history([api.file(DOCUMENTS["report.pdf"]), api.file(say("Read.").encode())]), tools=tools)
    assert second.text == "Read." and api.count(history([file])) == api.count(history(text))
