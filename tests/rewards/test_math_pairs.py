"""Pairs of answers by kind, model-labelled. Each is tried with either side as the gold."""

import pytest

from megarl.rewards.math import matches

EQUAL = "  ==  "
UNEQUAL = "  !=  "
KINDS = {
    "words": r"""
        stop  !=  pots
        \text{night}  !=  \text{thing}
        \text{dusty}  !=  study
        no  !=  on
        cat  !=  act
        bad  !=  dab
        Mary  !=  Army
        \text{odd}  !=  \text{do}
        ABC  !=  ACB
        XIV  !=  XVI
        IV  !=  VI
        HT  !=  TH
        \{HH, HT\}  !=  \{HH, TH\}
        \{HH, HT\}  ==  \{HT, HH\}
        hht  !=  hth
        AB  !=  ab
        xy  ==  yx
        \text{abc}  !=  \text{cba}
        the eyes  !=  they see
        3 cats  !=  3 acts
        x+listen  !=  x+silent
        \text{not even}  !=  \text{even}
        \text{yes or no}  !=  yes
        \text{A or B}  !=  A, B
        \text{Odd}  ==  odd
        \textbf{TRUE}  ==  \text{true}
        No.  ==  no
        "east"  ==  \text{East}
        \text{right triangle}  ==  Right Triangle
        \text{Ann and Bob}  ==  Bob, Ann
        xyz  ==  zyx
        abc  ==  cab
        mgh  ==  hgm
        \frac{nRT}{V}  ==  \frac{TRn}{V}
        \frac12 at^2  ==  \frac{t^2a}{2}
        ad-bc  ==  -cb+da
        2dx  ==  2xd
    """,
    "options": r"""
        \text{(D)}  ==  D
        \textbf{(C)}  ==  c
        B)  ==  (B)
        \text{Option E}  ==  E
        (A)  !=  (B)
        A, B  !=  A
        \text{(A) or (B)}  !=  B
    """,
    "case": r"""
        R  !=  r
        A  !=  a
        X+x  !=  2x
        \pi R^2  !=  \pi r^2
        Mm  !=  m^2
        \Delta  !=  \delta
        E  !=  e
        I^2  !=  -1
        (A,a)  !=  (a,A)
        a_N  !=  a_n
        F(x)  !=  f(x)
        A+b  !=  a+B
        R+r  ==  r+R
        \frac{GMm}{r^2}  ==  \frac{mMG}{r^2}
        x^T  ==  x^{T}
    """,
    "times": r"""
        2:10  !=  4:20
        1:15 pm  !=  2:30 pm
        9:05\text{ a.m.}  !=  9:05\text{ p.m.}
        9:05\text{ PM}  !=  9:05
        7\text{ AM}  !=  7\text{ PM}
        7 pm  !=  7
        12:00 am  !=  12:00 pm
        3:05  !=  \frac35
        1:10:20  !=  2:20:40
        6:30 \text{ p.m.}  !=  0.2
        9:05\,\mathrm{PM}  ==  \text{9:05 p.m.}
        09:05  ==  9:05
        21:05  ==  9:05 pm
        7 PM  ==  7:00 p.m.
        9{:}05  ==  9:05
    """,
    "ratios": r"""
        2:6:10  ==  1:3:5
        1 : 2 : 3 : 4  ==  2:4:6:8
        \frac12:\frac13  ==  3:2
        1:\sqrt3:2  ==  \sqrt3:3:2\sqrt3
        9:16  ==  \frac{9}{16}
        10:15  ==  2:3
        a:b  ==  \frac{a}{b}
        1:3:5  !=  1:5:3
        1:3:5  !=  \frac{1}{15}
        1:3:5  !=  1:15
        12:2:3  !=  2
        5:2  !=  2:5
        0:0  !=  1:2
        1:3:5  !=  1,3,5
    """,
    "products": r"""
        4(5)  ==  20
        4(5)  !=  9
        (4)(5)  ==  20
        (4)5  !=  9
        -4(5)  ==  -20
        4[5]  ==  20
        2(3)(4)  ==  24
        1+4(5)  ==  21
        6(1/2)  ==  3
        6(\frac12)  !=  6.5
        (6)\frac12  ==  3
        2\binom{4}{2}  ==  12
        2\binom{4}{2}  !=  8
        \frac{4(5)}{2}  ==  10
        0.5(4)  ==  2
        x(x+2)  ==  x^2+2x
        n(n+1)/2  ==  \frac{n^2+n}{2}
        4 5  !=  9
        4 5  !=  20
        4 5  !=  45
        4\,5  !=  9
        4\;5  !=  45
        4~5  !=  9
        4\hspace{1em}500  !=  4500
        4\quad\frac12  !=  4.5
        4\quad -1  !=  3
        4\qquad 5  !=  20
        4\quad 500  !=  4500
        4\\5  !=  9
        4\text{ }5  !=  9
        x+4 5  !=  x+9
        1.5 2  !=  3
        2**3  ==  8
        2**3  !=  23
        2*3  ==  6
        3\,\frac14  ==  3.25
        -3\tfrac{1}{4}  ==  -3.25
        -3 1/4  ==  -\frac{13}{4}
        3\frac14  !=  \frac34
        2^3\frac12  ==  4
        12\,345  ==  12345
        \frac{1,000}{3}  ==  \frac{1000}{3}
        1,000\pi  ==  1000\pi
        (1,100)  ==  (1, 100)
        (1,100)  !=  1100
        1,000, 2,000  ==  2000, 1000
    """,
    "scale words": r"""
        4\text{ quadrillion}  !=  4
        4 quintillion  !=  4
        4\text{ Million}  !=  4
        4 millions  !=  4
        \text{4 billion dollars}  !=  4
        4 dozen eggs  !=  4
        4\text{ thirds}  !=  4
        4 tenths  !=  4
        4 hundredths  !=  4
        4 halves  !=  4
        4 lakh  !=  4
        4\text{k}  !=  4
        4\text{ M}  !=  4
        4\text{ bn}  !=  4
        4 squared  !=  4
        4\text{ cubed}  !=  4
        4 doubled  !=  4
        4 quadrupled  !=  4
        4 factorial  !=  4
        4\text{ pi}  !=  4
        4 times pi  !=  4
        4 plus one  !=  4
        4 below zero  !=  4
        4 and a half  !=  4
        4 to the fifth  !=  4
        0.4 repeating  !=  0.4
        \text{negative }4  !=  4
        4\text{ million}  !=  4\text{ billion}
        \frac12\text{ million}  !=  \frac12
        4.5\text{ million}  ==  4,500,000
        \$4 billion  ==  4\times10^9
        2 dozen  ==  24
        3 hundred thousand  ==  300000
    """,
    "primes and calls": r"""
        g''(t)  !=  g'(t)
        y'  !=  y
        y^{\prime}  !=  y
        A'B'  !=  AB
        f′(x)  !=  f(x)
        y'=2x  !=  y=2x
        f(2)  !=  2f
        f(x+y)  !=  f(x)+f(y)
        P(3)  !=  3P
        f^{-1}(x)  !=  \frac{x}{f}
        \bar{x}  !=  x
        \vec{a}  !=  \hat{a}
        g^{\prime\prime}(t)  ==  g''(t)
        g′(t)  ==  g^\prime(t)
        2y'+1  ==  1+2y'
        f(x+1)  ==  f(1+x)
        f'(x)=2x  ==  2x
    """,
    "and, or and regions": r"""
        x\le0\text{ or }x\ge3  ==  (-\infty,0]\cup[3,+\infty)
        x\ge3 or x\le0  ==  x\le0 \lor 3\le x
        x<0, x>3  ==  x<0\text{ or }x>3
        x>0\text{ and }x\le3  ==  (0,3]
        x>0\text{ and }x<3  ==  0<x<3
        3>x>0  ==  x\in(0,3)
        x\ne2  ==  (-\infty,2)\cup(2,\infty)
        \mathbb{R}\setminus\{2\}  ==  x\neq 2
        x>0\text{ and }x\ne1  ==  (0,1)\cup(1,\infty)
        \{x\mid x>2\}  ==  (2,\infty)
        \{x\in\mathbb{R}: x\le2\}  ==  (-\infty,2]
        (0,1]\cup(1,2)  ==  (0,2)
        \{0\}\cup[1,2]  ==  x=0\text{ or }1\le x\le2
        (-\infty,1) U (2,\infty)  ==  (2,\infty)\cup(-\infty,1)
        \text{all real numbers}  ==  (-\infty,\infty)
        x>a  ==  (a,\infty)
        x\ge\sqrt8  ==  [2\sqrt2,\infty)
        x=1\text{ or }x=2  ==  2,1
        1, 2,\text{ or }3  ==  \{3,2,1\}
        x=1\text{ and }y=2  ==  y=2, x=1
        x>0\text{ and }y>0  ==  y>0, x>0
        x<0\text{ and }x>3  !=  x<0\text{ or }x>3
        x<0\text{ and }x>3  !=  (-\infty,0)\cup(3,\infty)
        x<0\text{ and }x>3  !=  x<1\text{ and }x>9
        x>0\text{ or }x<3  !=  (0,3)
        x>0\text{ or }y>0  !=  x>0\text{ and }y>0
        x=1\text{ or }y=2  !=  x=1\text{ and }y=2
        x\ne1\text{ or }x\ne2  !=  x\ne1\text{ and }x\ne2
        x\le0\text{ or }x>3  !=  (-\infty,0)\cup(3,\infty)
        (0,2)\cup(1,3)  !=  (0,2)\cap(1,3)
        x>1  !=  y>1
        x>1  !=  x\ge1
        x>1  !=  1
        x\ne1  !=  1
        x\notin(0,1)  !=  (0,1)
        x^2<4  !=  (-2,2)
        -x>1  !=  x>-1
    """,
    "equations": r"""
        y=2x+3  ==  2x-y+3=0
        x^2+y^2=4  ==  \frac{x^2}{4}+\frac{y^2}{4}=1
        y=\frac1x  ==  xy=1
        x=3+4=7  ==  7
        3=x  ==  x=3
        \text{Area}=12  ==  12
        \angle ABC=40^\circ  ==  40
        a_n=2^n  ==  2^n
        \frac13\approx0.33  ==  \frac13
        x=1,y=2  ==  (1,2)
        y=2,x=1  ==  (1,2)
        (x,y)=(1,2)  ==  x=1,y=2
        (n,k)=(5,2)  ==  (5,2)
        x_1=1,x_2=2  ==  2,1
        x=\pm3  ==  -3,3
        x\in\{1,2\}  ==  1,2
        \frac{1\pm\sqrt5}{2}  ==  \frac{1-\sqrt5}{2},\frac{1+\sqrt5}{2}
        \begin{cases}x=1\\y=2\end{cases}  ==  x=1,y=2
        x=1,y=2\text{ or }x=3,y=4  ==  (1,2),(3,4)
        a+b\le c  ==  c-a\ge b
        x=3  !=  y=3
        2x=6  !=  6
        x^2=4  !=  4
        5=7  !=  7
        5=7  !=  5
        x=5=7  !=  7
        x=2,y=1  !=  (1,2)
        x=2,y=1  !=  x=1,y=2
        x=1,y=2;x=3,y=4  !=  x=1,y=4;x=3,y=2
        \pm3  !=  3
        y=2x+3  !=  y=2x-3
        \sqrt{x}=3  !=  3
        xy=0  !=  x=0
    """,
    "containers": r"""
        (3,10^{-30})  !=  (3,10^{-31})
        (3,10^{-30})  !=  (3,0)
        \{3^{-70},1\}  !=  \{3^{-71},1\}
        [0,2^{-90}]  !=  [0,2^{-91}]
        (2^{-90},\infty)  !=  x>0
        x=2^{-90}  !=  x=2^{-91}
        10^{-30}x  !=  10^{-31}x
        x+10^{-30}  !=  x
        1+10^{-30}i  !=  1
        \pi+10^{-60}  !=  \pi
        e^{-200}  !=  0
        (1,0.0000001)  !=  (1,0.0000002)
        \begin{pmatrix}1\\2^{-80}\end{pmatrix}  !=  \begin{pmatrix}1\\2^{-81}\end{pmatrix}
        100!+1  !=  100!
        1000000.5  !=  1000000.4
        0.5000001  !=  0.5
        (1,2,3)  !=  (1,3,2)
        (1,2)  !=  \{1,2\}
        (1,2)  !=  [1,2]
        (1,2),(3,4)  !=  (1,4),(3,2)
        (1,2),(3,4)  !=  1,2,3,4
        (1,2)  !=  (1,2),(2,1)
        1,1,2  !=  1,2,2
        \begin{pmatrix}1&2\end{pmatrix}  !=  \begin{pmatrix}1\\2\end{pmatrix}
        \begin{vmatrix}1&2\\3&4\end{vmatrix}  !=  \begin{pmatrix}1&2\\3&4\end{pmatrix}
        (3,2^{-80})  ==  (3,4^{-40})
        (0.333333,1)  ==  (\frac13,1)
        (3,4),(1,2)  ==  \{(1,2),(3,4)\}
        \langle1,2,3\rangle  ==  (1,2,3)
        \begin{bmatrix}1&0.5\\0&1\end{bmatrix}  ==  \begin{pmatrix}1&\frac12\\0&1\\\end{pmatrix}
        \left(\begin{array}{c}1\\2\end{array}\right)  ==  \begin{pmatrix}1\\2\end{pmatrix}
        \{5\}  ==  5
    """,
    "repeating decimals": r"""
        0.\overline{27}  ==  \frac{3}{11}
        1.2\overline{3}  ==  \frac{37}{30}
        -0.\bar{6}  ==  -\frac23
        .\bar6  ==  2/3
        0.\dot{1}4285\dot{7}  ==  \frac17
        0.8\dot3  ==  \frac56
        0.(45)  ==  \frac{5}{11}
        0.8(3)  ==  \frac56
        0.8333\ldots  ==  \frac56
        0.272727...  ==  \frac{3}{11}
        0.\overline{9}  ==  1
        0.6̅  ==  \frac23
        (0.\overline{6},1)  ==  (\frac23,1)
        33.\overline{3}\%  ==  \frac13
        0.\overline{27}  !=  0.27
        0.2\overline{7}  !=  0.\overline{27}
        0.\overline{6}  !=  0.67
        0.\overline{6}  !=  0
    """,
    "roots and functions": r"""
        \sqrt[5]{-32}  ==  -2
        \sqrt[3]{-\frac{1}{27}}  ==  -\frac13
        \sqrt[3]{-2}  ==  -\sqrt[3]2
        (-27)^{1/3}  ==  -3
        ∛-64  ==  -4
        2sqrt(3)  ==  \sqrt{12}
        sqrt(2)/2  ==  \frac{1}{\sqrt2}
        \sqrt(x+(1+2))  ==  \sqrt{x+3}
        2√(3)  ==  √12
        √2/2  ==  \sqrt\frac12
        \sqrt{3+2\sqrt2}  ==  1+\sqrt2
        \sqrt{-4}  ==  2i
        \sqrt{x^2}  ==  |x|
        \sqrt[3]{x}  ==  x^{1/3}
        e^{i\pi}  ==  -1
        \frac{1}{1+i}  ==  \frac{1-i}{2}
        \log_2 8  ==  3
        \log_{10}100  ==  \log 100
        ln(8)  ==  3\ln2
        2^10  ==  1024
        2^(n+1)  ==  2\cdot2^n
        \lfloor 7/2\rfloor  ==  3
        5!  ==  120
        \dbinom52  ==  10
        \binom{n}{2}  ==  \frac{n(n-1)}{2}
        \max(2,3)  ==  3
        \sum_{k=1}^{4}k  ==  10
        \sin^{-1}1  ==  \frac\pi2
        2\sin x\cos x  ==  \sin(2x)
        3.141593  ==  \pi
        \sqrt[3]{-8}  !=  2
        \sqrt[4]{-16}  !=  -2
        \sqrt{-4}  !=  -2
        \sqrt(4)+5  !=  3
        \sqrt{x^2}  !=  x
        \sqrt[3]{8}  !=  \sqrt8
        -2^2  !=  4
        \gcd(4,6)  !=  1
        \ln 2  !=  \log 2
        \frac10  !=  \frac20
        \infty  !=  -\infty
    """,
    "degrees": r"""
        \cos 60^{\circ}  ==  0.5
        \tan(45°)  ==  1
        2\sin 45^\circ  ==  \sqrt2
        \sin^2 30^\circ  ==  \frac14
        \sin 20^\circ  ==  \cos 70\degree
        \sin(30^\circ+60^\circ)  ==  1
        \frac{1}{\cos 60^\circ}  ==  2
        \sin 30\text{ degrees}  ==  \frac12
        45\text{ degrees}  ==  45°
        45^\circ  ==  \frac{\pi}{4}
        22°30'  ==  22.5^\circ
        180^\circ-x  ==  180-x
        \sin 30^\circ  !=  \sin 30
        \sin 30  !=  \frac12
        \cos 30^\circ  !=  \frac12
        45^\circ  !=  45\text{ radians}
        20^\circ C  !=  20^\circ F
    """,
    "unicode": r"""
        x³−2x  ==  x^3-2x
        10⁻³  ==  0.001
        2¹⁰  ==  1024
        2¹⁰  !=  210
        x²  !=  2x
        a₁+a₂  ==  a_2+a_1
        ¾  ==  0.75
        2¼  ==  2.25
        2¼  !=  \frac{21}{4}
        ⅓  !=  \frac12
        3×10⁸  ==  3e8
        6÷4  ==  1.5
        2·3  ==  6
        2π  ==  2\pi
        2θ  ==  \theta+\theta
        x≥2  ==  [2,∞)
        (−∞,1)∪(2,∞)  ==  x<1\text{ or }x>2
        ±2  ==  2,-2
        –5  ==  -5
        –5  !=  5
        １２  ==  12
        （1，2）  ==  (1,2)
        ℝ  ==  \mathbb R
        ℝ  !=  R
        ℤ  !=  ℕ
        50％  ==  0.5
    """,
    "styling": r"""
        \bm{7}  ==  7
        \mathbf 7\boldsymbol\pi  ==  7\pi
        \mathbf{x}^2  ==  x^2
        \color{red}{7}  ==  7
        {\color{red} 7}  ==  7
        \colorbox{yellow}{$7$}  ==  7
        \textcolor[rgb]{1,0,0}{\frac72}  ==  3.5
        \underline{\mathbf{7}}  ==  7
        \textbf{\textit{7}}  ==  7
        {\bf 7}  ==  7
        \Large 7  ==  7
        \displaystyle\frac72  ==  3.5
        \mathbf{-\sqrt{4}}  ==  -2
        2^\mathbf{10}  ==  1024
        \Bigl[1,2\Bigr)  ==  [1,2)
        \left\{1,2\right\}  ==  \{2,1\}
        \,7\,  ==  7
        **7**  ==  7
        `7`  ==  7
        \(7\)  ==  7
        \pi\mathbf{r}  ==  r\pi
        {1\over2}  ==  0.5
        \boldsymbol{-7}  !=  7
        -\mathbf{7}  !=  7
        \mathbb{7}  ==  7
        \bbox[yellow]{7}  ==  7
        \phantom{7}8  !=  7
        \cancel{7}  !=  7
        \overline{7}  !=  7
        \Bigl[1,2\Bigr)  !=  (1,2)
        \textcolor{7}{8}  !=  7
        \lfloor x\rfloor  !=  x
    """,
    "units": r"""
        9\,\mathrm{m^3}  ==  9
        9\ \text{m}/\text{s}^2  ==  9
        9\,\mathrm{kg\cdot m/s}  ==  9
        9\,\frac{\text{km}}{\text{h}}  ==  9
        9 m/s  ==  9
        9 m  ==  9
        9cm  ==  9
        9 g/cm^3  ==  9
        9 kWh  ==  9
        9 m/n  !=  9
        9 cm²  ==  9
        9 mph  ==  9\text{ miles per hour}
        9 sq. ft.  ==  9\text{ square feet}
        9\text{ square units}  ==  9\text{ cm}^2
        9 cm squared  ==  9
        \text{9 red pens}  ==  9 pens
        \textbf{9 Days}  ==  9
        9 years old  ==  9
        9 dollars in total  ==  \$9
        9 times  ==  9
        9 more apples  ==  9
        9\,\Omega  ==  9
        9^{\text{th}}  ==  9
        9th  ==  9
        £9.50  ==  9.5
        -\$9  ==  -9
        9€  ==  9
        ¥9,000  ==  9000
        \text{Rs. }9  ==  9
        USD 9  ==  9
        \$9/hour  ==  9
        9 percent  ==  0.09
        12.5\%  ==  \frac18
        \frac{\sqrt3}{2}\text{ cm}  ==  \frac{\sqrt3}{2}
        2x\text{ cm}  ==  2x
        2 m  ==  m+m
        (3\text{ cm},4\text{ cm})  ==  (3,4)
        101_2  ==  101
        9\text{ cm}  !=  9\text{ m}
        9\text{ cm}^2  !=  9\text{ cm}^3
        9 km  !=  9 km/h
        9 hours  !=  9 minutes
        \$9  !=  €9
        \$9  !=  9 cents
        9 km east  !=  9 km west
        9\%\text{ increase}  !=  9\%\text{ decrease}
        9\%  !=  0.09\%
        9\%  !=  900
        -€9  !=  9
        9 hours 30 minutes  !=  9
        9x  !=  9
        9 abc  !=  9
        9\mathrm{x}  !=  9
        9\mathrm{i}  !=  9
        9\text{ e}  !=  9
        9mg  !=  9
        9 x/y  !=  9
        9/m  !=  9
        9\mu  !=  9
        101_2  !=  101_3
        101_2  !=  5
    """,
    "empty set": r"""
        ∅  ==  \emptyset
        \{\}  ==  \varnothing
        \left\{\,\right\}  ==  \emptyset
        \text{the empty set}  ==  \varnothing
        \text{No solution}  ==  \emptyset
        x\in\varnothing  ==  \emptyset
        \{0\}  !=  \emptyset
        0  !=  \varnothing
        \{\emptyset\}  !=  \emptyset
        (2,1)  !=  \emptyset
        (1,1)  !=  \emptyset
    """,
    "hedges": r"""
        7 or 8  !=  7
        8\text{ or }7  !=  7
        7\text{ (or 8)}  !=  7
        7 (8)  !=  7
        7/8  !=  7
        7-8  !=  7
        7 to 8  !=  7
        7; 8  !=  8
        7\text{ or more}  !=  7
        7\text{ or so}  !=  7
        7 at most  !=  7
        7 and up  !=  7
        7+  !=  7
        7?  !=  7
        7\text{ is wrong}  !=  7
        7\text{ maybe}  !=  7
        \text{not }7  !=  7
        \text{at least }7  !=  7
        \text{less than }7  !=  7
        \ne7  !=  7
        >7  !=  7
        \neg7  !=  7
        7\pm1  !=  7
        7\to8  !=  7
        7\implies8  !=  8
        7\pmod{9}  !=  7
        7!  !=  7
        7\text{ (rejected)}  !=  7
        7\text{ (extraneous)}  !=  7
        7\text{ cannot work}  !=  7
        7\text{ fails}  !=  7
        7\text{ invalid}  !=  7
        7\text{ milliards}  !=  7
        7\text{ Millionen}  !=  7
        7\text{ millones}  !=  7
        3 quarters  !=  3
        3\text{ quarters of an hour}  !=  3
        3\text{ quarters}  ==  3 quarters
        2^3^2  !=  64
        (2^3)^2  ==  64
        2^{3^2}  ==  512
        7} or {8  !=  7
        8} \boxed{7  !=  7
        [7,8]  !=  7
        \{7,8\}  !=  7
        1,2,\ldots  !=  1,2
        7 apples or 8 apples  !=  7
        7 apples, 8 pears  !=  7
        0.75\text{ (or 3/4)}  ==  3/4
    """,
}


@pytest.mark.parametrize("kind", KINDS)
def test_pairs_in_both_directions(kind):
    misgraded = []
    for line in KINDS[kind].strip().splitlines():
        are_equal = EQUAL in line
        first, second = line.strip().split(EQUAL if are_equal else UNEQUAL)
        if matches(first, second) != are_equal or matches(second, first) != are_equal:
            misgraded.append(line.strip())
    assert not misgraded, "\n".join(misgraded)


def test_an_answer_may_restate_what_was_asked_but_an_equation_needs_both_sides():
    assert matches("m+n=7", "7")
    assert matches(r"\sin x=0.6", "3/5")
    assert not matches("7", "x+y=7")
